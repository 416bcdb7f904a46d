"""`--image` and `/image`."""

import json

import pytest

from shardctl import InvalidRequestError
from shardctl.cli.picture_files import read_picture, typed_paths
from tests.cli.outcomes import assert_fails, reply_of
from tests.mixed import ANSWER_TOKENS, PATTERN, QUESTION, RED, asking_about, greedy
from tests.models import TINY

GREEDY = ("--temperature", 0, "--max-tokens", ANSWER_TOKENS, "--json")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The home folder and the working one, with two pictures."""
    (tmp_path / "Ann's red (1).png").write_bytes(RED)
    (tmp_path / "pattern.png").write_bytes(PATTERN)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "line",
    [
        "Ann's red (1).png",
        "~/Ann's red (1).png",
        '"~/Ann\'s red (1).png"',
        r"{folder}/Ann\'s\ red\ \(1\).png",
        r"'{folder}/Ann'\''s red (1).png'",
        "file://{folder}/Ann%27s%20red%20(1).png",
    ],
)
def test_a_path_as_people_type_or_drag_it(folder, line):
    assert [read_picture(path) for path in typed_paths(line.format(folder=folder))] == [RED]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("my photo.png", "my photo.png cannot be read: No such file"),
        ("~draft.png", "~draft.png cannot be read: No such file"),
        (".", "cannot be read: Is a directory"),
        ("a" * 300, "cannot be read: File name too long"),
        ("a\0", "is not the name of a file"),
        ("https://pictures.test/a.png", "is a URL"),
    ],
    ids=range(6),
)
def test_a_wrong_path_is_named_whole(folder, line, cause):
    (path,) = typed_paths(line)
    with pytest.raises(InvalidRequestError, match=cause):
        read_picture(path)


def test_generate_sends_the_pictures_in_order(ask_mixed, mixed_client, folder):
    result = ask_mixed("generate", QUESTION, "--image", "pattern.png", "--image", "Ann's red (1).png", *GREEDY)
    assert reply_of(result)["logprobs"] == greedy(mixed_client, asking_about(PATTERN, RED)).logprobs


def test_a_chat_sends_pictures_with_the_next_message_and_keeps_them(ask_mixed, mixed_client, folder):
    lines = ["/image pattern.png", "/clear", '/image "Ann\'s red (1).png" pattern.png', QUESTION, "And?"]
    result = ask_mixed("chat", *GREEDY, input="\n".join(lines))
    first, second = map(json.loads, result.stdout.splitlines())
    chat = asking_about(RED, PATTERN)
    assert first["logprobs"] == greedy(mixed_client, chat).logprobs
    chat += [{"role": "assistant", "content": first["text"]}, {"role": "user", "content": "And?"}]
    assert second["logprobs"] == greedy(mixed_client, chat).logprobs


def test_a_mistake_is_named_at_once(ask_mixed, processes, folder):
    assert_fails(processes.run("run", "Hi", "--image", "missing.png"), 2, "missing.png cannot be read")
    assert_fails(ask_mixed("chat", "--model", TINY, input="/image pattern.png"), 2, "cannot see pictures")
