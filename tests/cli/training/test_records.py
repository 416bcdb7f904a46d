import json

import pytest

from shardctl.cli.documents import read_documents
from shardctl.cli.training.records import as_chat, digest_of, read_example
from shardctl.shared.errors import InvalidRequestError

QUESTION = {"role": "user", "content": "Q"}
ANSWER = {"role": "assistant", "content": "A"}
PAIR = {"prompt": "Q", "completion": "A"}


@pytest.fixture
def read(tmp_path):
    def read(*records, encoding="utf-8", newline="\n"):
        file = tmp_path / "data.jsonl"
        file.write_bytes(newline.join(map(json.dumps, records)).encode(encoding))
        return read_documents(str(file), "auto", "text", read_example)

    return read


@pytest.mark.parametrize("record", [PAIR, {"messages": [QUESTION, ANSWER]}, PAIR | {"text": None, "messages": None}])
def test_forms_of_one_exchange(read, record):
    assert as_chat(*read(record)).content == [QUESTION, ANSWER]


def test_answers_within_a_prompt_do_not_count(read):
    (document,) = read({"prompt": [QUESTION, ANSWER, QUESTION], "completion": "A"})
    assert [message.get("weight") for message in document.content] == [0, 0, 0, None]


def test_tools_may_be_a_list_or_its_json(read):
    tools = [{"name": "f"}]
    documents = read(PAIR | {"tools": tools}, PAIR | {"tools": json.dumps(tools)})
    assert [document.keywords["tools"] for document in documents] == [tools, tools]


def test_the_digest_follows_the_examples_and_not_how_they_are_saved(read):
    digest = digest_of(read(PAIR, "text"))
    assert digest == digest_of(read(PAIR | {"id": 7}, {"text": "text"}, encoding="utf-16", newline="\r\n\r\n"))
    reordered = dict(reversed(QUESTION.items()))
    assert digest_of(read({"messages": [QUESTION]})) == digest_of(read({"messages": [reordered]}))
    assert digest != digest_of(read(PAIR | {"completion": "B"}, "text"))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "Q"}, "expected an object"),
        ([QUESTION], "expected an object"),
        ({"messages": [QUESTION, "A"]}, "expected an object"),
        (PAIR | {"completion": 4}, '"completion" must be a string or a list'),
        (PAIR | {"completion": " "}, '"completion" is empty'),
        (PAIR | {"tools": "{"}, '"tools" must be a list'),
        (PAIR | {"images": ["cat.png"]}, "picture"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}, ANSWER]}, "picture"),
    ],
)
def test_a_bad_line_is_named(read, record, cause):
    with pytest.raises(InvalidRequestError, match=f"line 2: .*{cause}"):
        read(PAIR, record)
