"""The page as a real gateway serves it, with statuses and answers that the tests make up."""

import re

import pytest

from shardctl.shared.protocol.progress import Progress
from shardctl.shared.protocol.training import TrainingProgress, TrainingStatus
from tests.client.gateway.web.statuses import model, shard, status, worker
from tests.client.gateway.web.visit import expect
from tests.exhaustive import exhaustive

ONE_WORKER = status([worker("a")], [model(shard("a", 0, 4))])

MARKDOWN = {
    "# One\ntext\n### Three": "<h3>One</h3><p>text</p><h5>Three</h5>",
    "**a *b*** _c_ ~~d~~": "<p><strong>a <em>b</em></strong> <em>c</em> <del>d</del></p>",
    "`*a*` ``b`c`` \\*d\\*": "<p><code>*a*</code> <code>b`c</code> *d*</p>",
    "snake_case_name, 2*3*4, a * b * c, **open": "<p>snake_case_name, 2*3*4, a * b * c, **open</p>",
    "- a\n  - b\n\n- c\n\nd": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ul><p>d</p>",
    "3. a\n   ```\n   x\n   ```\n4. b": "<ol start=3><li><p>a</p><pre><code>x</code></pre></li><li><p>b</p></li></ol>",
    "````md\n```\n# x\n````\n---": "<pre><code>```\n# x</code></pre><hr>",
    "```py\nif unfinished:\n    pass": "<pre><code>if unfinished:\n    pass</code></pre>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "| a | b |\n|---|--:|\n| `x\\|y` | 2 |": (
        "<div class=table><table><thead><tr><th>a</th><th class=right>b</th></tr></thead>"
        "<tbody><tr><td><code>x|y</code></td><td class=right>2</td></tr></tbody></table></div>"
    ),
    "[*a*](https://x.test/b_(c)), or http://x.test/d.": (
        "<p><a href=https://x.test/b_(c)><em>a</em></a>, or <a href=http://x.test/d>http://x.test/d</a>.</p>"
    ),
}

MARKUP = "<img src=x onerror=alert(1)><script>alert(1)</script><a href=javascript:alert(1)>&lt;</a>"
BAD_ADDRESSES = ("javascript:alert(1)", "JaVaScRiPt:alert(1)", "\x01javascript:alert(1)", "data:text/html,x", "/status")


@pytest.fixture
def chat(visit, empty_gateway):
    """Ask something, and have these events be the answer."""

    def answered(*events, **options):
        visit.pretend_answer(*events, **options)
        visit.ask(f"Question {len(visit.chats)}")
        visit.wait_for_answer()

    visit.pretend_status(ONE_WORKER)
    visit.open(empty_gateway)
    return answered


def test_markdown(visit, chat):
    for written, expected in MARKDOWN.items():
        chat(written)
        drawn = re.sub(r' (tabindex|title|target|rel)="[^"]*"|"', "", visit.text.inner_html())
        assert drawn == expected


def test_a_hostile_answer_stays_text(visit, chat):
    links = " ".join(f"[x]({address})" for address in BAD_ADDRESSES)
    image = '![leak](https://x.test/"onclick="alert(1))'
    chat({"reasoning_content": MARKUP}, f"{MARKUP}\n\n{links}\n\n{image}", {"error": {"message": MARKUP}})
    assert visit.answer.text_content().count(MARKUP) == 3
    expect(visit.answer.locator("img, script, [onclick]")).to_have_count(0)
    expect(visit.answer.locator("a")).to_have_attribute("href", "https://x.test/%22onclick=%22alert(1)")


@exhaustive
def test_endless_nesting_and_unclosed_marks_do_not_break_the_page(visit, chat):
    chat("\n\n".join([*(marks * 10_000 + "x" for marks in ("> ", "- ", "**a ", "[", "`a", "_a ")), "The end."]))
    expect(visit.text.locator("> p").last).to_have_text("The end.")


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
    said = [[message["content"] for message in sent["messages"]] for sent in visit.chats]
    assert said == [["Question 0"], ["Question 0", "Four.", "Question 1"], ["Question 2"]]


def test_a_broken_answer_says_so(visit, chat):
    chat({"error": {"message": "The queue is full."}})
    expect(visit.answer.get_by_role("alert")).to_have_text("The queue is full.")
    expect(visit.field).to_have_value("Question 0")
    chat("Half an", is_complete=False)
    expect(visit.text).to_have_text("Half an")
    expect(visit.answer.get_by_role("alert")).to_contain_text("connection was lost")
    assert len(visit.chats[-1]["messages"]) == 1


@exhaustive
def test_the_chosen_model_stays_chosen(visit, chat):
    picker = visit.page.get_by_label("Model")
    expect(visit.field).to_be_visible()
    expect(picker).to_be_hidden()
    visit.pretend_status(status([], [model(id="acme/one"), model(id="acme/two")]))
    picker.select_option(label="two")
    visit.pretend_status(status([], [model(id="acme/zero"), model(id="acme/one"), model(id="acme/two")]))
    expect(picker.locator("option")).to_have_count(3)
    chat("Hello.")
    assert visit.chats[0]["model"] == "acme/two"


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
    expect(visit.page.get_by_label("Model")).to_be_visible()
    chat(f"{long}\n\n```\n{long}\n```\n\n{'| head ' * 12}|\n{'|---' * 12}|")
    assert visit.page.evaluate(sideways) == []
    visit.page.get_by_text("Cluster", exact=True).click()
    expect(visit.workers.first).to_be_visible()
    assert visit.page.evaluate(sideways) == []
