"""Where pictures stand in a prompt, whatever the role and the template."""

import base64
import re
import shutil

import pytest

from shardctl import InvalidRequestError, ModelError
from shardctl.shared.protocol.answer_format import AnswerFormat
from shardctl.shared.protocol.options import Options
from tests.broker.pictures.reading import PICTURE, open_reader, prepare, says
from tests.checkpoints import edit_json
from tests.drawings import file_of, pattern
from tests.models import TINY
from tests.pictures import PICTURE_FAMILIES, picture_case

WIDE, TALL = picture_case("qwen3_5").pictures
CHAT = AnswerFormat(is_chat=True)


def reader_of(family, **options):
    return open_reader(picture_case(family).folder, **options)


def changed_reader(tmp_path, family, template=None, **renamed_tokens):
    folder = shutil.copytree(picture_case(family).folder, tmp_path / family)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    for file in folder.glob("tokenizer*.json"):
        for old, new in renamed_tokens.items():
            file.write_text(file.read_text().replace(old, new))
    return open_reader(folder)


def text_of(prepared):
    """With the count of each tile's rows in their place."""
    pieces = [prepared.spell(token).decode() for token in prepared.prompt]
    for placed in reversed(prepared.tiles):
        pieces[placed.start : placed.start + placed.rows] = [f"[{placed.rows}]"]
    return "".join(pieces)


def data_url(file):
    return {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"}}


def test_data_urls_are_taken_in_the_order_of_their_parts():
    expected = prepare(reader_of("qwen3_5"), [says("user", PICTURE, "a", "b", PICTURE, PICTURE)], [WIDE, TALL, WIDE])
    mixed = prepare(reader_of("qwen3_5"), [says("user", data_url(WIDE), "a", "b", data_url(TALL), data_url(WIDE))], [])
    assert (mixed.prompt, mixed.tiles) == (expected.prompt, expected.tiles)
    assert "[35]<|vision_end|>a\nb<|vision_start|>[30]<|vision_end|><|vision_start|>[35]" in text_of(mixed)


@pytest.mark.parametrize("family", PICTURE_FAMILIES)
@pytest.mark.parametrize("role", ["system", "assistant", "tool"])
def test_a_message_of_any_role_may_have_a_picture(family, role):
    messages = [says(role, "before", PICTURE, "after"), says("user", PICTURE)]
    prepared = prepare(reader_of(family), messages, [WIDE, TALL])
    assert [placed.tile for placed in prepared.tiles] == [expected.tile for expected in picture_case(family).tiles]
    assert re.search(r"before.*\[\d+\].*after.*\[\d+\]", text_of(prepared), re.DOTALL)


def test_a_template_that_knows_no_parts_gets_its_pictures(tmp_path):
    reader = changed_reader(tmp_path, "gemma4", "{% for m in messages %}{{ m.role + ': ' + m.content }}.{% endfor %}")
    assert text_of(prepare(reader, [says("user", "See", PICTURE)], [WIDE])) == "user: See<|image>[63]<image|>."


def test_a_template_that_knows_only_parts_gets_plain_text():
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = "<|im_start|>System: Be brief.<end_of_utterance>\nUser: Hi<end_of_utterance>\nAssistant:"
    assert text_of(prepare(reader_of("idefics3"), messages)) == expected


def test_a_template_that_would_drop_or_reorder_pictures_is_refused(tmp_path):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content + '.' }}{% endfor %}"
    reader = changed_reader(tmp_path, "gemma4", template)
    with pytest.raises(InvalidRequestError, match=re.escape("holds <|image|> 0 times, and needs it 1")):
        prepare(reader, [says("user", "Draw"), says("assistant", PICTURE), says("user", "More")], [WIDE])
    messages = [says("system", PICTURE), says("user", PICTURE), says("assistant", "Yes"), says("user", "More")]
    with pytest.raises(InvalidRequestError, match="in another order"):
        prepare(reader, messages, [WIDE, TALL])


@pytest.mark.parametrize("family", PICTURE_FAMILIES)
def test_no_text_becomes_a_token_of_a_picture(family):
    tags = "<image><start_of_image><image_soft_token><|image|><|vision_start|><|image_pad|>"
    plain = prepare(reader_of(family), [says("user", "." * len(tags), PICTURE)], [WIDE])
    spelt = prepare(reader_of(family), [says("user", tags, PICTURE)], [WIDE])
    assert (spelt.tiles, len(spelt.prompt)) == (plain.tiles, len(plain.prompt))
    assert tags in text_of(spelt)


def test_gemma_3_needs_no_token_for_its_rows(tmp_path):
    case = picture_case("gemma3")
    prepared = prepare(changed_reader(tmp_path, "gemma3", image_soft_token="other"), case.messages, case.pictures)
    assert [placed.start for placed in prepared.tiles] == [expected.start for expected in case.tiles]
    assert prepared.spell(prepared.prompt[prepared.tiles[0].start]) == b"<pad>"


def test_a_tower_does_not_go_with_another_familys_tokenizer(tmp_path):
    with pytest.raises(ModelError, match="has no <start_of_image>"):
        changed_reader(tmp_path, "gemma3", start_of_image="other")


def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path):
    folder = shutil.copytree(picture_case("gemma3").folder, tmp_path / "model")
    edit_json(folder / "processor_config.json", image_processor={"do_resize": False})
    with pytest.raises(ModelError, match="do_resize"):
        open_reader(folder)


def test_plain_text_has_a_placeholder_for_each_picture():
    assert text_of(prepare(reader_of("gemma4"), "<|image|> is", [WIDE])) == "<|image>[63]<image|> is"
    with pytest.raises(InvalidRequestError, match=re.escape("holds <|image|> 0 times, and needs it 1")):
        prepare(reader_of("gemma4"), "It is", [WIDE])
    with pytest.raises(InvalidRequestError, match="ends within a picture"):
        prepare(reader_of("qwen3_5"), "It is <|image_pad|>", [WIDE])


@pytest.mark.parametrize("pictures", [[], [WIDE], [TALL, WIDE], [WIDE, TALL, WIDE]], ids=len)
def test_an_answer_is_not_resumed_with_other_pictures(pictures):
    reader = reader_of("qwen3_5")
    version = prepare(reader, "Hi").model.version
    with pytest.raises(InvalidRequestError, match="does not match its pictures"):
        prepare(reader, picture_case("qwen3_5").prompt_ids, pictures, version=version, received=(1, 2))


def test_tokens_are_counted_beyond_the_context():
    counted = prepare(reader_of("gemma4"), [says("user", *[PICTURE] * 10)], [WIDE] * 10, Options(max_tokens=0))
    assert len(counted.prompt) == 10 * (63 + 2) + len(prepare(reader_of("gemma4"), [says("user", "")]).prompt)


def test_a_snapshot_is_taken_after_the_picture_in_a_system_prompt():
    prepared = prepare(reader_of("qwen3_5"), [says("system", PICTURE), says("user", PICTURE)], [WIDE, TALL], form=CHAT)
    assert prepared.boundaries == (len(prepared.prompt) - 1, (prepared.tiles[1].start - 1,))


@pytest.mark.parametrize(
    ("parts", "files", "cause"),
    [
        ([PICTURE, PICTURE], 1, "Picture 2 has no file"),
        ([PICTURE, data_url(file_of(pattern(1, 1)))], 2, "Picture 2 has no file"),
        ([PICTURE], 2, "Picture 2 has no place"),
        ([{"type": "image_url", "image_url": "https://example.com/a.png"}], 0, "Picture 1, in message 1, is a URL"),
        (
            [{"type": "image_url", "image_url": {"url": "data:image/png;base64,a"}}],
            0,
            "Picture 1, in message 1, is not valid base64",
        ),
        ([data_url(file_of(pattern(1, 1)))] * 33, 0, "more pictures than the limit of 32"),
        ([PICTURE, {"type": "input_audio"}], 1, "Message 1 has a part of type 'input_audio'"),
    ],
)
def test_parts_and_files_that_do_not_agree_are_refused(parts, files, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        prepare(reader_of("qwen3_5"), [says("user", *parts)], [WIDE] * files)


def test_a_model_without_a_tower_says_that_it_cannot_see():
    for reader in (open_reader(TINY), reader_of("gemma3", mmproj="off")):
        with pytest.raises(InvalidRequestError, match=r"cannot see pictures.*--mmproj"):
            prepare(reader, [says("user", PICTURE)], [WIDE])
