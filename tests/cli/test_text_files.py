import json

import pytest

from shardctl import InvalidRequestError
from shardctl.cli.documents import read_documents
from shardctl.shared.protocol.options import MAX_COUNTED_TOKENS

TEXTS = ["A naïve line", "你好\u2028🦙\nmore"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def read(folder, name, content, format="auto", field="text"):
    (folder / name).write_bytes(content)
    return [document.content for document in read_documents(str(folder / name), format, field)]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_however_a_file_is_saved_it_reads_the_same(tmp_path, encoding, newline):
    lines = "\n \n".join(json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS)
    for name in ("a.jsonl", "a.txt"):
        assert read(tmp_path, name, f"\n{lines}\n\n".replace("\n", newline).encode(encoding)) == TEXTS
    prose = "\n\n".join(TEXTS)
    assert read(tmp_path, "a.txt", f"\n{prose}\n".replace("\n", newline).encode(encoding)) == [prose]


def test_other_shapes_of_json_lines(tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    content = f'"bare"\n{{"body": "named"}}\n{json.dumps({"messages": chat})}'.encode()
    assert read(tmp_path, "a.jsonl", content, field="body") == ["bare", "named", chat]
    assert read(tmp_path, "a.jsonl", b'{"text": "x"}', format="text") == ['{"text": "x"}']


def test_a_very_long_text_is_cut_at_line_ends_and_loses_nothing(tmp_path):
    text = "one line of it\n" * 80_000 + "你" * 600_000
    pieces = read(tmp_path, "a.txt", text.encode())
    assert "".join(pieces) == text
    assert pieces[0].endswith("\n")
    assert max(len(piece.encode()) for piece in pieces) < MAX_COUNTED_TOKENS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\r\n\r\n{"text": "b"', "line 3: this is not one JSON value"),
        (b'{"text": "a"\n{"text": "b"}', "line 1: this is not one JSON value"),
        (b'{"text": "a"}\n{"body": "b"}', 'line 2: expected an object with a string "text"'),
        (b'{"text": "a"}\n{"text": null}', "line 2: expected"),
        (b'{"text": "a"}\n[1, 2]', "line 2: expected"),
        (b"fine\nna\xefve", "line 2: this is not UTF-8"),
        (b"a long enough first line of text\n\0", "line 2: a NUL byte"),
        (b"\n \n", "is empty"),
    ],
)
def test_a_bad_line_is_named(tmp_path, content, message):
    with pytest.raises(InvalidRequestError, match=message):
        read(tmp_path, "data", content)
