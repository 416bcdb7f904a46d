"""The page against real brokers and workers."""

import re

import httpx
import pytest

from shardctl import Client
from tests.client.gateway.web.visit import expect, wait_for_gateway
from tests.cluster.conftest import Rig
from tests.cluster.streams import stages, totals
from tests.exhaustive import exhaustive
from tests.processes import wait_until

TOKENS = 120
# Printable letters only, so that the tiny model's noise is visible and does not end early.
LETTERS = dict.fromkeys(range(64, 90), 100)


@pytest.fixture
def rig(processes, visit):
    """The page of a two-worker cluster, whose answers are slow until the file `rig.linger` is removed."""
    with Client(processes.address) as client:
        rig = Rig(processes, client)
        rig.start("ab", "--stages", 2, "--http")
        rig.linger = processes.folder / "linger"
        rig.linger.touch()
        wait_for_gateway(processes.url)
        visit.add_to_chats(seed=1, max_tokens=TOKENS, logit_bias=LETTERS)
        visit.open(processes.url)
        yield rig


def test_a_killed_worker_leaves_the_picture_and_the_answer_carries_on(rig, visit):
    survivor, victim = stages(rig.client)
    expect(visit.workers).to_have_text([survivor, victim])
    visit.ask("Tell me a story.")
    expect(visit.figures).to_contain_text("tokens/s")
    expect(visit.page.get_by_role("group", name=f"Worker {victim}")).to_contain_text("ms/step")

    rig.workers[victim].kill()
    expect(visit.workers).to_have_text([survivor])
    expect(visit.page.get_by_role("group", name=f"Worker {survivor}")).to_contain_text(re.compile("layers 0.3"))
    expect(visit.events).to_contain_text(f"{victim} left.")
    expect(visit.events).to_contain_text("Failover")
    expect(visit.button("Stop")).to_be_visible()

    rig.workers[survivor].kill()
    expect(visit.figures).to_contain_text("paused, waiting for workers")
    expect(visit.figures).not_to_contain_text("tokens/s")
    rig.linger.unlink()
    rig.add("c")
    visit.wait_for_answer()
    expect(visit.figures).to_contain_text(f" {TOKENS} tokens")
    expect(visit.page.locator(".model").get_by_role("note")).to_contain_text("stage")
    expect(visit.page.locator(".problem:visible")).to_have_count(0)

    question = [{"role": "user", "content": "Tell me a story."}]
    assert visit.text.inner_text() == rig.client.generate(question, seed=1, max_tokens=TOKENS, logit_bias=LETTERS).text


@exhaustive
def test_stop_cancels_the_request_and_keeps_the_text(rig, visit):
    visit.ask("Tell me a story.")
    expect(visit.figures).to_contain_text("tokens/s")
    visit.button("Stop").click()
    expect(visit.figures).to_contain_text("stopped")
    wait_until(lambda: rig.client.status()["requests"]["running"] == 0)
    assert 0 < len(visit.text.inner_text()) <= totals(rig.client)["generated_tokens"] < TOKENS
    expect(visit.field).to_be_focused()


@exhaustive
def test_the_key_is_asked_for_once_and_stays_out_of_urls(processes, visit):
    processes.broker("--require-key", "--http")
    wait_for_gateway(processes.url)
    keys = processes.keys()
    key = keys["client"]
    visit.open(processes.url)
    field, refusal = visit.page.get_by_label("Client key"), visit.page.get_by_role("alert")
    expect(field).to_be_focused()
    expect(refusal).to_be_hidden()

    field.fill("wrong")
    field.press("Enter")
    expect(refusal).to_contain_text("key")
    field.fill(f" {key} ")
    field.press("Enter")
    expect(visit.health).to_have_text("no model")
    visit.reload()
    visit.ask("Hello")
    expect(visit.answer.get_by_role("alert")).to_contain_text("model")  # the broker's own refusal: the key was sent

    expect(visit.button("Load a model…")).to_be_hidden()
    visit.button("Manage models…").click()
    dialog = visit.page.get_by_role("dialog")
    dialog.get_by_label("Cluster key").fill(key)
    visit.button("Use key").click()
    expect(dialog.get_by_role("alert")).to_contain_text("That is not the cluster key.")
    dialog.get_by_label("Cluster key").fill(keys["cluster"])
    visit.button("Use key").click()
    expect(visit.button("Load a model…")).to_be_visible()
    assert not [url for url in visit.requests for secret in (*keys.values(), "wrong") if secret in url]


def test_a_gateway_that_was_started_without_a_key_gives_its_own_reason(processes, visit):
    processes.broker("--require-key")
    elsewhere = {"SHARDCTL_HOME": str(processes.folder / "elsewhere")}
    processes.start("gateway", "--broker", processes.address, "--http-port", processes.port + 2, env=elsewhere)
    wait_for_gateway(processes.url)
    visit.open(processes.url)
    field = visit.page.get_by_label("Client key")
    expect(field).to_be_visible()
    reason = httpx.get(f"{processes.url}/status").json()["error"]["message"]
    field.fill(processes.keys()["client"])
    field.press("Enter")
    expect(visit.page.get_by_role("alert")).to_have_text(reason.replace("`", ""))


def test_a_chat_past_the_context_loses_its_oldest_turns_and_says_so(visit, tiny_cluster):
    sent = []
    visit.page.on("request", lambda request: request.post_data and sent.append(request.post_data_json["messages"]))
    visit.add_to_chats(seed=1, max_tokens=4, logit_bias=LETTERS)
    visit.open(tiny_cluster.url)
    questions = ["x" * 130, "y" * 130, "z"]
    for number, question in enumerate(questions, 1):
        visit.ask(question)
        expect(visit.page.get_by_role("article", name="Answer")).to_have_count(number)
        visit.wait_for_answer()
    expect(visit.page.get_by_role("note")).to_have_text([re.compile("its oldest 2 messages were dropped")])
    asked = [[message["content"] for message in messages[::2]] for messages in sent]
    assert asked == [questions[:1], questions[:2], questions[1:]]
