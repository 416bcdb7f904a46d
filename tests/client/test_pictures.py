"""How a client takes pictures out of a chat."""

import base64

import pytest

from shardctl import ContextLengthError, InvalidRequestError
from shardctl.shared.protocol.codec import MAX_PICTURE_BYTES, MAX_PICTURES
from shardctl.shared.protocol.pictures import take_pictures
from tests.mixed import RED, SEEING, as_base64, asking_about, data_url, greedy, image_part
from tests.models import TINY

FILE = bytes(range(256))
LARGE_FILE = FILE * 1000  # its base64 is decoded in several pieces
TEXT = {"type": "text", "text": "a"}


@pytest.mark.parametrize(
    "url",
    [
        f"data:text/plain;charset=utf-8;BASE64,{as_base64(LARGE_FILE)}",
        f"data:;base64,{base64.encodebytes(LARGE_FILE).decode()}".replace("\n", "\r\n"),
        f"data:image/jpeg;base64,{base64.urlsafe_b64encode(LARGE_FILE).decode().rstrip('=')}",
        as_base64(LARGE_FILE),
    ],
    ids=["another media type", "in lines", "for URLs and unpadded", "bare"],
)
def test_base64_as_programs_write_it(url):
    _, files = take_pictures([{"role": "user", "content": [image_part(url)]}])
    assert files == (LARGE_FILE,)


def test_pictures_of_any_role_are_taken_in_order_and_the_chat_is_left_alone():
    first = image_part(data_url(b"1"))
    chat = [
        {"role": "user", "content": (TEXT, first)},
        {"role": "assistant", "content": "a"},
        {"role": "tool", "tool_call_id": "1", "content": image_part(data_url(b"2"))},
    ]
    messages, files = take_pictures(chat)
    assert [message["content"] for message in messages] == [[TEXT, {"type": "image"}], "a", [{"type": "image"}]]
    assert (files, messages[2]["tool_call_id"], chat[0]["content"]) == ((b"1", b"2"), "1", (TEXT, first))


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (image_part("https://pictures.test/a.png"), "is a URL, and shardctl fetches none"),
        (image_part("file:///a.png"), "is a URL"),
        ({"type": "image", "source": {"type": "url", "url": "http://pictures.test/a"}}, "is a URL"),
        ({"type": "input_image", "file_id": "file-1", "image_url": None}, "is a file id"),
        ({"type": "image", "source": {"type": "file", "file_id": "file-1"}}, "is a file id"),
        (image_part("data:image/svg+xml,<svg/>"), "is a data URL without base64"),
        (image_part("data:image/png;base64,b'AAAA'"), "is not valid base64"),
        (image_part("data:image/png;base64,AAAAé"), "is not valid base64"),
        (image_part("data:image/png;base64,AA==AA"), "is not valid base64"),
        (image_part("A" * 65_534 + "==AAAA"), "is not valid base64"),  # where a piece ends
        (image_part("AAAAA"), "is not valid base64"),
        (image_part("data:image/png;base64,"), "is empty"),
        ({"type": "image"}, "of type image, has no data"),
    ],
)
def test_a_refusal_names_the_picture_and_the_cause(part, cause):
    with pytest.raises(InvalidRequestError, match=f"Picture 2, in message 2, {cause}"):
        take_pictures([*asking_about(FILE), {"role": "user", "content": [part]}])


def test_the_limits(mixed_client):
    with pytest.raises(ContextLengthError, match=f"limit of {MAX_PICTURES}"):
        mixed_client.generate(asking_about(*[FILE] * (MAX_PICTURES + 1)))
    with pytest.raises(ContextLengthError, match="The pictures take 48"):
        mixed_client.generate(asking_about(bytes(MAX_PICTURE_BYTES), FILE))
    with pytest.raises(InvalidRequestError, match="cannot see pictures"):
        mixed_client.generate(asking_about(RED), model=TINY)


def test_every_method_takes_pictures(mixed_client):
    reply = greedy(mixed_client, asking_about(RED))
    *_, closing = mixed_client.stream(asking_about(RED), temperature=0, max_tokens=len(reply.tokens))
    assert closing.reply.logprobs == reply.logprobs
    with pytest.raises(InvalidRequestError, match="cannot score a prompt with pictures"):  # as Gemma 3 cannot
        mixed_client.score(asking_about(RED), model=SEEING)
