"""Pictures in the page's chat."""

import pytest

from tests.client.gateway.web.statuses import model, shard, status, worker
from tests.client.gateway.web.visit import expect
from tests.mixed import ANSWER_TOKENS, PATTERN, QUESTION, RED, SEEING, asking_about, greedy
from tests.models import TINY

# Fires a paste or a drop of one file, as the browser would.
SEND_FILE = """([type, name, mediaType, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name, { type: mediaType }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  document.body.dispatchEvent(type === "paste" ? new ClipboardEvent(type, options) : new DragEvent(type, options));
}"""


def send_file(visit, how, name, file, media_type="image/png"):
    visit.page.evaluate(SEND_FILE, [how, name, media_type, list(file)])


def waiting(visit):
    return visit.page.get_by_role("list", name="Pictures to send").get_by_role("img")


@pytest.fixture
def seeing(visit, mixed_cluster):
    visit.add_to_chats(temperature=0, max_tokens=ANSWER_TOKENS)
    visit.open(mixed_cluster.url)
    expect(visit.button("Attach pictures")).to_be_visible()
    return visit


def test_pictures_are_chosen_pasted_dropped_removed_and_sent(seeing, mixed_client):
    with seeing.page.expect_file_chooser() as chooser:
        seeing.button("Attach pictures").click()
    chooser.value.set_files({"name": "chosen.png", "mimeType": "image/png", "buffer": RED})
    send_file(seeing, "paste", "pasted.png", RED)
    send_file(seeing, "drop", "dropped.png", PATTERN)
    expect(waiting(seeing)).to_have_count(3)
    seeing.button("Remove pasted.png").click()
    with seeing.page.expect_request("**/v1/chat/completions") as request:
        seeing.ask(QUESTION)
    assert request.value.post_data_json["messages"] == asking_about(RED, PATTERN)
    expect(seeing.figures).to_contain_text(f"{len(greedy(mixed_client, asking_about(RED, PATTERN)).tokens)} tokens")
    expect(waiting(seeing)).to_have_count(0)
    sent = seeing.page.get_by_role("article", name="You").get_by_role("img")
    assert sent.evaluate_all("pictures => pictures.map(picture => picture.naturalWidth)") == [64, 64]

    send_file(seeing, "drop", "next.png", PATTERN)
    expect(waiting(seeing)).to_have_count(1)
    seeing.reload()
    expect(waiting(seeing)).to_have_attribute("alt", "next.png")
    with seeing.page.expect_request("**/v1/chat/completions") as request:
        seeing.button("Retry").click()
    assert request.value.post_data_json["messages"] == asking_about(RED, PATTERN)


def test_a_bad_file_is_named_and_nothing_is_lost(seeing):
    send_file(seeing, "drop", "notes.pdf", b"%PDF", "application/pdf")
    expect(seeing.page.get_by_role("alert")).to_have_text("notes.pdf is not a picture.")
    send_file(seeing, "drop", "cut.png", PATTERN[:200])
    seeing.ask(QUESTION)
    expect(seeing.answer.get_by_role("alert")).to_contain_text("Picture 1")
    expect(waiting(seeing)).to_have_attribute("alt", "cut.png")
    expect(seeing.field).to_have_value(QUESTION)


def test_only_models_that_chat_are_offered_and_pictures_only_for_one_that_sees(seeing):
    picker = seeing.page.get_by_role("combobox", name="Model")
    assert picker.evaluate("picker => [...picker.options].map(option => option.value)") == [SEEING, TINY]
    picker.select_option(TINY)
    expect(seeing.button("Attach pictures")).to_be_hidden()
    send_file(seeing, "paste", "pasted.png", RED)
    expect(seeing.page.get_by_role("alert")).to_have_text("llama cannot see pictures.")


def test_many_pictures_fit_a_phone(visit, empty_gateway):
    visit.page.set_viewport_size({"width": 320, "height": 568})
    visit.pretend_status(status([worker("a")], [model(shard("a", 0, 4), can_see=True)]))
    visit.open(empty_gateway)
    expect(visit.button("Attach pictures")).to_be_visible()
    visit.page.locator("#chooser").set_input_files([{"name": "a.png", "mimeType": "image/png", "buffer": RED}] * 33)
    expect(visit.page.get_by_role("alert")).to_have_text("A chat may have 32 pictures.")
    expect(waiting(visit)).to_have_count(32)
    expect(visit.button("Send")).to_be_in_viewport(ratio=1)
    assert visit.page.evaluate("document.documentElement.scrollWidth") == 320
