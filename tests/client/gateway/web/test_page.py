"""The page as a real gateway serves it, with statuses and answers that the tests make up."""

import itertools
import re

from shardctl.shared.protocol.progress import Progress
from shardctl.shared.protocol.status import StandbyStatus
from shardctl.shared.protocol.training import TrainingProgress, TrainingStatus
from tests.client.gateway.web.statuses import ONE_WORKER, model, shard, status, worker
from tests.client.gateway.web.test_markdown import MARKUP
from tests.client.gateway.web.visit import expect
from tests.exhaustive import exhaustive
from tests.processes import wait_until

CUT_LABELS = """() => [...document.querySelectorAll("#health, .totals dt, .gauge, .gauge span")]
    .filter((label) => label.scrollWidth > label.clientWidth).map((label) => label.textContent)"""


def test_hostile_names_stay_text(visit, empty_gateway):
    name = MARKUP.replace("/", "")
    visit.pretend_status(status([], []))
    visit.open(empty_gateway)
    expect(visit.health).to_have_text("no model")
    models = model(shard(name, 0, 4), id=name), model(state="failed", problem=name)
    visit.pretend_status(status([worker(name, engine=name)], models))
    expect(visit.workers).to_have_text([name])
    expect(visit.events).to_contain_text(f"{name} joined.")
    expect(visit.page.locator("main").locator("img, script, a")).to_have_count(0)


@exhaustive
def test_thinking_is_folded_and_not_sent_again(visit, chat):
    chat({"reasoning_content": "Let me see."}, "Fo", "ur.")
    thoughts = visit.answer.get_by_text("Let me see.")
    expect(thoughts).to_be_hidden()
    visit.answer.get_by_text("Thinking").press("Enter")
    expect(thoughts).to_be_visible()
    chat("Yes.")
    visit.button("New chat").click()
    chat("Hello.")
    assert visit.said == [["Question 0"], ["Question 0", "Four.", "Question 1"], ["Question 2"]]


def test_a_broken_answer_says_so(visit, chat):
    chat({"error": {"message": "The queue is full."}})
    expect(visit.answer.get_by_role("alert")).to_have_text("The queue is full.")
    expect(visit.field).to_have_value("Question 0")
    chat("Half an", is_complete=False)
    expect(visit.text).to_have_text("Half an")
    expect(visit.answer.get_by_role("alert")).to_contain_text("connection was lost")
    assert len(visit.chats[-1]["messages"]) == 1


def test_the_picker_is_true_and_each_answer_names_its_model(visit, chat):
    one, two = model(id="acme/one"), model(id="acme/two")
    others = model(id="acme/new", state="loading"), model(id="a/nap", state="idle"), model(id="b/nap", state="failed")
    visit.pretend_role(default_model="acme/two")
    visit.pretend_status(status([], [one, two, *others]))
    labels = ["one", "two", "new (loading)", "a/nap (on demand)", "b/nap (failed)"]
    expect(visit.picker.locator("option")).to_have_text(labels)
    expect(visit.picker).to_have_value("acme/two")
    chat("Hello.")
    expect(visit.figures).to_contain_text("two")

    visit.pretend_status(status([], [one]))
    expect(visit.picker.locator("option:checked")).to_have_text("two (unloaded)")
    expect(visit.page.get_by_role("note")).to_have_text("two is no longer served. Pick another model.")
    chat({"error": {"message": "It is not served."}})
    visit.picker.select_option("acme/one")
    chat("Hi.")
    assert [sent["model"] for sent in visit.chats] == ["acme/two", "acme/two", "acme/one"]
    expect(visit.page.locator(".answer footer")).to_contain_text(["two", "two", "one"])


def test_an_on_demand_model_says_that_its_first_answer_waits(visit, chat):
    visit.pretend_status(status([worker("a")], [model(state="idle", on_demand=True)]))
    expect(visit.page.get_by_role("note")).to_contain_text("its first answer waits")
    expect(visit.health).to_contain_text("ready")
    visit.hold_answers()
    visit.ask("Hello")
    expect(visit.figures).to_have_text("small · waiting for the model to load")
    visit.pretend_status(status([worker("a")], [model(state="waiting", on_demand=True)]))
    expect(visit.figures).to_have_text("small · waiting for room on the workers")


def test_a_double_click_on_send_gives_one_whole_answer(visit, chat):
    held = visit.hold_answers()
    visit.field.fill("Hello")
    visit.button("Send").hover()
    visit.page.mouse.down()
    visit.page.mouse.up()
    expect(visit.button("Stop")).to_be_visible()
    visit.page.mouse.down(click_count=2)
    visit.page.mouse.up(click_count=2)
    wait_until(lambda: visit.button("Stop").is_visible() and held, 10)
    (route,) = held
    route.fulfill(body='data: {"choices": [{"delta": {"content": "Whole."}}]}\n\ndata: [DONE]\n\n')
    expect(visit.text).to_have_text("Whole.")
    expect(visit.figures).to_have_text("small")


def test_load_is_shown_by_model(visit, empty_gateway):
    def after(steps):
        work = {"steps": steps, "busy_seconds": steps * 0.02}
        models = model(shard("a", 0, 4, **work), id="busy"), model(shard("a", 0, 4), id="resting")
        return status([worker("a", **work)], models)

    steps = itertools.count(0, 10)
    visit.page.route("**/status", lambda route: route.fulfill(json=after(next(steps))))
    visit.open(empty_gateway)
    busy, resting = (visit.page.get_by_role("group", name="Worker a").nth(index) for index in (0, 1))
    expect(busy).to_contain_text("20.0 ms/step")
    assert resting.text_content().endswith("busy0%")


def test_replicas_ranks_downloads_and_idle_workers(visit, empty_gateway):
    download = Progress("downloading", 250 * 10**6, 10**9)
    shards = shard("d", 0, 4, download, replica=1), shard("c", 2, 4), shard("b", 0, 2, rank=1), shard("a", 0, 2)
    visit.pretend_status(status(map(worker, "abcde"), [model(*shards)]))
    visit.open(empty_gateway)
    expect(visit.workers).to_have_text(list("abcd"))
    first, second = visit.page.get_by_role("list", name="Stages").all()
    expect(first.get_by_role("listitem")).to_have_text([re.compile("rank 0.*rank 1"), re.compile("layers 2.3")])
    expect(second).to_contain_text(re.compile("downloading.*250 MB of 1 GB"))
    expect(visit.page.locator(".idle strong")).to_have_text(["e"])
    visit.page.set_viewport_size({"width": 1600, "height": 900})
    assert visit.page.evaluate(CUT_LABELS) == []

    shards = shard("a", 0, 2, download), shard("b", 2, 4, Progress("downloading", 9, 10))
    visit.pretend_status(status(map(worker, "ab"), [model(*shards, state="loading")]))
    expect(visit.page.get_by_role("note")).to_have_text("small is still loading: 25% downloaded.")


def test_the_standby_is_shown_with_its_problem(visit, empty_gateway):
    shown = visit.page.locator("#standby")
    visit.pretend_status(status([], [], standby=StandbyStatus("attic:7700", "ready")))
    visit.open(empty_gateway)
    expect(shown).to_have_text("The standby broker at attic:7700 is ready.")
    visit.pretend_status(status([], [], standby=StandbyStatus("attic:7700", "incomplete", "It lacks <b>a</b> folder.")))
    expect(shown).to_have_text("The standby broker at attic:7700 is incomplete. It lacks <b>a</b> folder.")
    visit.pretend_status(status([], []))
    expect(shown).to_have_count(0)


def test_a_training_job_shows_its_curves_and_an_adapter_its_base(visit, empty_gateway):
    progress = TrainingProgress(3, 4, 812.0, ((1, 3.0), (2, 2.0), (3, 1.0)), ((0, 2.5), (2, 1.5)))
    trained = model(shard("a", 0, 4), training=TrainingStatus(True, progress))
    adapted = model(shard("a", 0, 4), id="tuned", base="acme/small", adapter="/adapters/poems")
    visit.pretend_status(status([worker("a")], [trained, adapted]))
    visit.open(empty_gateway)
    job = visit.page.get_by_role("region", name="Training")
    expect(job).to_contain_text(re.compile("step 3 of 4 · 812 tokens/s.*loss 1.0000.*validation loss 1.5000"))
    expect(job.locator("polyline.loss")).to_have_attribute("points", "250,0 500,500 750,1000")
    expect(job.locator("polyline.validation")).to_have_attribute("points", "0,250 500,750")
    expect(visit.page.get_by_text("from small · adapter poems")).to_be_visible()


@exhaustive
def test_a_slow_failover_shows_as_recovering(visit, empty_gateway):
    visit.pretend_status(status([worker("a"), worker("b")], [model(shard("a", 0, 2), shard("b", 2, 4))]))
    visit.open(empty_gateway)
    expect(visit.health).to_contain_text("ready")
    reloading = model(shard("a", 0, 4, Progress("loading", 1, 2)), state="loading")
    visit.pretend_status(status([worker("a")], [reloading], failovers=1))
    expect(visit.health).to_contain_text("recovering")


@exhaustive
def test_an_outage_comes_and_goes(visit, empty_gateway):
    visit.pretend_status({"error": {"message": "The broker was lost."}}, status=503)
    visit.open(empty_gateway)
    outage = visit.page.get_by_text("The broker was lost.")
    expect(outage).to_be_visible()
    visit.pretend_status(ONE_WORKER)
    expect(visit.workers).to_have_text(["a"])
    expect(outage).to_be_hidden()


@exhaustive
def test_nothing_overflows_a_phone(visit, chat):
    long = "w" * 120
    sideways = """() => [...document.querySelectorAll("html, body > header, #cluster, #transcript, #composer")]
        .filter((part) => part.scrollWidth > part.clientWidth).map((part) => part.id || part.tagName)"""
    visit.page.set_viewport_size({"width": 320, "height": 640})
    models = model(shard(long, 0, 126), shard("b", 0, 126, rank=1), id=long), model(state="waiting", problem=long)
    visit.pretend_status(status([worker(long, device=long), worker("b"), worker("i" * 64)], models))
    expect(visit.picker).to_be_visible()
    chat(f"{long}\n\n```\n{long}\n```\n\n{'| head ' * 12}|\n{'|---' * 12}|")
    assert visit.page.evaluate(sideways) == []
    visit.page.get_by_text("Cluster", exact=True).click()
    expect(visit.workers.first).to_be_visible()
    assert visit.page.evaluate(sideways) == []


def test_a_phone_is_readable_and_has_room_for_a_finger(visit, chat):
    small = """() => [...document.querySelectorAll("button, select, #views label")]
        .filter((control) => control.checkVisibility() && Math.min(control.offsetWidth, control.offsetHeight) < 44)
        .map((control) => control.outerHTML)"""
    visit.page.set_viewport_size({"width": 360, "height": 640})
    visit.pretend_status(status([worker("a")], [model(shard("a", 0, 4), id="SmolLM2-135M-Instruct", can_see=True)]))
    expect(visit.picker).to_have_value("SmolLM2-135M-Instruct")
    chat("```\ncode\n```\n\n" + "A line.\n\n" * 40 + "The last line.")
    visit.field.fill("A draft\nof\nfour\nlines")
    expect(visit.text.get_by_text("The last line.")).to_be_in_viewport(ratio=1)
    assert visit.page.evaluate(small) == []
    width = visit.picker.bounding_box()["width"]
    visit.page.get_by_text("Cluster", exact=True).click()
    expect(visit.workers).to_be_visible()
    assert visit.page.evaluate(small) == visit.page.evaluate(CUT_LABELS) == []
    visit.button("Chats").click()
    visit.button("Question 0").click()
    expect(visit.field).to_be_visible()
    visit.page.set_viewport_size({"width": 1600, "height": 640})
    assert visit.picker.bounding_box()["width"] == width  # it was not squeezed
