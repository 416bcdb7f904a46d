"""Conversations: how they are kept, set up, retried and edited."""

import json
import secrets

import pytest

from tests.client.gateway.web.statuses import ONE_WORKER
from tests.client.gateway.web.visit import Visit, expect
from tests.exhaustive import exhaustive

BLOCK_STORAGE = """for (const name of ["indexedDB", "sessionStorage", "localStorage"]) {
  Object.defineProperty(window, name, { get() { throw new DOMException("Denied", "SecurityError"); } });
}"""

# Version 1 of the stored format, which every later page has to open.
STORE_VERSION_1 = """(version) => new Promise((resolve) => {
  const answer = { model: "acme/small", text: "Red.", thinking: "", tokens: 0, ending: "stop", skipped: 0, dropped: 0 };
  const turns = [{ text: "Which colour?", pictures: ["p"], answers: [answer], chosen: 0 }];
  const draft = { id: "c", updatedAt: 1, text: "Why?", pictures: [], model: "acme/small", settings: { seed: 7 } };
  const request = indexedDB.open("shardctl", version);
  request.onupgradeneeded = ({ target: { result: database } }) => {
    database.createObjectStore("chats", { keyPath: "id" }).put({ id: "c", revision: 1, updatedAt: 1, turns });
    database.createObjectStore("drafts", { keyPath: "id" }).put(draft);
    database.createObjectStore("pictures").put({ id: "p", name: "a.png", size: 0, url: "data:," }, ["chats", "c", "p"]);
  };
  request.onsuccess = () => resolve(request.result.close());
})"""


@pytest.fixture
def second_tab(visit, chat):
    """Another tab with the same chat, which has one turn."""
    chat("One.")
    visit.wait_until_stored()
    tab = Visit(visit.page.context)
    tab.pretend_status(ONE_WORKER)
    tab.open(visit.page.url)
    expect(tab.text).to_have_text("One.")
    yield tab
    assert tab.faults == []


def test_chats_and_drafts_outlive_a_reload_and_a_new_chat(visit, chat):
    chat("**One.**")
    visit.field.fill("Half a thought")
    visit.reload()
    expect(visit.text.locator("strong")).to_have_text("One.")
    expect(visit.field).to_have_value("Half a thought")

    visit.button("New chat").click()
    expect(visit.questions).to_have_count(0)
    visit.field.fill("Unsent")
    visit.reload()
    expect(visit.history).to_have_text(["Draft: Unsent", "Question 0"])
    visit.button("Question 0").click()
    expect(visit.field).to_have_value("Half a thought")
    chat("Two.")
    assert visit.said[-1] == ["Question 0", "**One.**", "Question 1"]

    visit.page.once("dialog", lambda dialog: dialog.accept())
    visit.history.first.get_by_role("button", name="Delete").click()
    visit.reload()
    expect(visit.history).to_have_text(["Draft: Unsent"])


def test_the_system_prompt_and_sampling_are_sent_and_kept(visit, chat):
    visit.button("Settings").click()
    for label, value in {"System prompt": "Be brief.", "Temperature": "0", "Top p": "7", "Seed": "3"}.items():
        visit.page.get_by_label(label).fill(value)
    visit.button("Done").click()
    expect(visit.page.get_by_label("Top p")).to_be_focused()
    visit.page.get_by_label("Top p").fill("0.9")
    visit.button("Done").click()
    visit.reload()
    visit.button("New chat").click()
    chat("Yes.")
    (sent,) = visit.chats
    assert sent["messages"][0] == {"role": "system", "content": "Be brief."}
    assert (sent["temperature"], sent["top_p"], sent["seed"], "top_k" in sent) == (0, 0.9, 3, False)


def test_retry_and_edit_keep_what_was_there(visit, chat):
    chat("First try.")
    visit.pretend_answer("Second try.")
    visit.button("Retry").click()
    expect(visit.text).to_have_text("Second try.")
    visit.button("Previous try").click()
    chat("Next.")
    visit.button("Edit").first.click()
    visit.page.get_by_label("Edited question").fill("Better")
    visit.button("Ask again").click()
    expect(visit.questions).to_have_text(["Better"])
    expect(visit.text).to_have_text("Next.")
    assert visit.said == [["Question 0"], ["Question 0"], ["Question 0", "First try.", "Question 2"], ["Better"]]
    visit.button("Question 0").click()
    expect(visit.questions).to_have_text(["Question 0", "Question 2"])


def test_two_tabs_follow_each_other_and_keep_both_sides_of_a_conflict(visit, chat, second_tab):
    chat("Two.")
    expect(second_tab.text).to_have_text("Two.")
    visit.hold_answers()
    visit.ask("Slow")
    expect(second_tab.figures).to_contain_text("unfinished")
    second_tab.chat("Meanwhile.")
    expect(visit.page.get_by_role("note")).to_contain_text("Another tab changed this chat too")
    expect(second_tab.history).to_have_count(2)
    visit.button("Stop").click()
    second_tab.reload()
    expect(second_tab.text).to_have_text("Meanwhile.")
    expect(visit.questions.last).to_have_text("Slow")


def test_a_blocked_store_is_named_and_the_chat_can_be_downloaded(visit, empty_gateway):
    visit.page.add_init_script(BLOCK_STORAGE)
    visit.open(empty_gateway)
    expect(visit.page.get_by_role("alert")).to_contain_text("blocks the page's storage")
    visit.chat("One.")
    visit.button("New chat").click()
    visit.button("Question 0").click()
    expect(visit.text).to_have_text("One.")
    assert visit.warns_of_leaving()
    with visit.page.expect_download() as download:
        visit.button("Download").click()
    (saved,) = json.loads(download.value.path().read_text())["chats"]
    assert saved["turns"][0]["answers"][0]["text"] == "One."


def test_a_full_store_is_named_and_catches_up_when_there_is_room(visit, empty_gateway):
    devtools = visit.page.context.new_cdp_session(visit.page)
    visit.open(f"{empty_gateway}/health")
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": empty_gateway, "quotaSize": 500_000})
    visit.open(empty_gateway)
    visit.chat("One.")
    visit.page.evaluate(
        "text => Object.assign(message, { value: text }).dispatchEvent(new Event('input'))", secrets.token_hex(600_000)
    )
    expect(visit.page.get_by_role("alert")).to_contain_text("storage is full")
    assert visit.warns_of_leaving()
    # A shorter draft is not enough: Chromium may go on counting the bytes of the write that it refused.
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": empty_gateway, "quotaSize": 50_000_000})
    visit.chat("Two.")
    expect(visit.page.get_by_role("alert")).to_be_hidden()
    visit.reload()
    expect(visit.text).to_have_text("Two.")


def store_chat(visit, url, version):
    visit.open(f"{url}/health")
    visit.page.evaluate(STORE_VERSION_1, version)
    visit.open(url)


def test_the_first_stored_format_opens(visit, empty_gateway):
    store_chat(visit, empty_gateway, 1)
    visit.button("Which colour?").click()
    expect(visit.text).to_have_text("Red.")
    expect(visit.questions.get_by_role("img")).to_have_attribute("alt", "a.png")
    expect(visit.field).to_have_value("Why?")


@exhaustive
def test_a_newer_stored_format_is_named(visit, empty_gateway):
    store_chat(visit, empty_gateway, 99)
    expect(visit.page.get_by_role("alert")).to_contain_text("newer shardctl")
