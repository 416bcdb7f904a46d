import importlib.util
import os
import shutil

import pytest

from tests.client.gateway.web.statuses import ONE_WORKER
from tests.client.gateway.web.visit import Visit, wait_for_gateway
from tests.processes import Processes

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


# Not for the session: while Playwright runs, no other test can start an event loop.
@pytest.fixture(scope="package")
def browser():
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if not program or not importlib.util.find_spec("playwright"):
        give_up = pytest.fail if os.environ.get("SHARDCTL_TEST_EVERYTHING") else pytest.skip
        give_up("the page's tests need " + ("the playwright package" if program else "chromium on PATH"))
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="package")
def empty_gateway(tmp_path_factory):
    """The URL of a real gateway with no model and no workers."""
    with Processes(tmp_path_factory.mktemp("gateway")) as processes:
        processes.broker("--http")
        wait_for_gateway(processes.url)
        yield processes.url


@pytest.fixture
def visit(browser):
    """Every visit also checks that the page raised no error and asked nothing of another origin."""
    with browser.new_context() as context:
        started = Visit(context)
        yield started
        assert started.faults == []


@pytest.fixture
def chat(visit, empty_gateway):
    """`visit.chat`, on the page of a made-up cluster."""
    visit.pretend_status(ONE_WORKER)
    visit.open(empty_gateway)
    return visit.chat
