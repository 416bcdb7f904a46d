"""The operator's controls, against a real gateway whose broker has one worker and a Hub."""

import re

import pytest

from tests.client.gateway.waiting import models_of
from tests.client.gateway.web.test_cluster import LETTERS
from tests.client.gateway.web.visit import expect, wait_for_gateway
from tests.hub import GATED, OPEN, STALLING


@pytest.fixture
def load(visit, empty):
    """Load a model from the page."""

    def load(hub_id, name="", dtype="auto", on_demand=False):
        dialog = visit.page.get_by_role("dialog")
        if dialog.is_hidden():
            visit.button("Load a model…").click()
        dialog.get_by_label("Hugging Face id").fill(hub_id)
        dialog.get_by_label("Name").fill(name)
        dialog.get_by_label("Weights").select_option(dtype)
        dialog.get_by_label("On demand").set_checked(on_demand)
        with visit.page.expect_response("**/operator/load"):
            visit.button("Load").click()
        expect(dialog.locator(".primary:disabled")).to_have_count(0)

    visit.page.on("dialog", lambda question: question.accept())
    visit.add_to_chats(seed=1, max_tokens=4, logit_bias=LETTERS)
    visit.open(empty.url)
    return load


def test_a_load_shows_its_refusal_its_failure_or_its_progress(visit, load):
    load("./a/folder")
    expect(visit.page.get_by_role("dialog").get_by_role("alert")).to_contain_text("not a model on the Hugging Face Hub")
    load(GATED)
    expect(visit.model("gated").locator(".problem")).to_contain_text("HF_TOKEN")
    expect(visit.picker).to_have_text("gated (failed)")
    visit.button("Unload gated").click()

    load(f" {STALLING} ")
    expect(visit.model("stalling")).to_contain_text(re.compile(r"downloading0 B of \d"))
    expect(visit.picker).to_have_text("stalling (loading)")
    visit.button("Unload stalling").click()
    expect(visit.health).to_have_text("no model")


def test_an_on_demand_model_is_offered_while_idle_and_placed_by_a_question(visit, empty, load):
    load(OPEN, name="nap", dtype="f32", on_demand=True)
    expect(visit.picker).to_have_text("nap (on demand)")
    expect(visit.model("nap")).to_contain_text(re.compile("idle.*on demand · f32"))
    expect(visit.workers).to_have_count(0)
    visit.ask("Hello")
    expect(visit.figures).to_contain_text(re.compile("nap · .*4 tokens"), timeout=240_000)
    expect(visit.workers).to_have_text(["a"])
    expect(visit.picker).to_have_text("nap")

    visit.button("Unload nap").click()
    expect(visit.picker).to_have_text("nap (unloaded)")
    assert models_of(empty.http) == {}


def test_a_request_that_waits_for_its_model_is_listed_and_cancelled(visit, load):
    load(STALLING, on_demand=True)
    expect(visit.picker).to_have_text("stalling (on demand)")
    visit.ask("Hello")
    expect(visit.figures).to_have_text("stalling · waiting for the model to load")
    requests = visit.page.get_by_role("region", name="Open requests")
    expect(requests).to_contain_text(re.compile(r"stalling.*queued for \d+ s · \d+ tokens in · 0 out"))

    visit.pretend_role(is_operator=False)
    expect(visit.page.get_by_role("region", name="Cluster").get_by_role("button")).to_have_text(["Manage models…"])
    visit.page.unroute("**/operator")
    requests.get_by_role("button", name="Cancel").click()
    expect(visit.answer.get_by_role("alert")).to_contain_text("An operator cancelled")
    expect(requests).to_be_hidden()
    expect(visit.field).to_have_value("Hello")


def test_the_picker_begins_with_the_gateways_default_model(visit, empty, processes):
    options = ("--broker", empty.address, "--http-port", processes.port + 2, "--default-model", "second")
    processes.start("gateway", *options)
    for name in ("first", "second"):
        empty.http.post("/operator/load", json={"model": OPEN, "name": name, "on_demand": True}).raise_for_status()
    wait_for_gateway(processes.url)
    visit.open(processes.url)
    expect(visit.picker.locator("option")).to_have_text(["first (on demand)", "second (on demand)"])
    expect(visit.picker).to_have_value("second")
