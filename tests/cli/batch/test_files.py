"""A batch's input, its output and its pace, without a cluster."""

import asyncio
import json

import pytest

from shardctl import InvalidRequestError, ShardctlError
from shardctl.cli.batch.output import open_results
from shardctl.cli.batch.prompts import PromptLine, open_prompts
from shardctl.cli.batch.runner import answer_all

PROMPTS = ["A naïve line", "你好\u2028🦙", "The last"]
SETTINGS = {"model": "tiny", "seed": 1}


@pytest.fixture
def read(tmp_path):
    def read(content, name="in.txt"):
        (tmp_path / name).write_bytes(content)
        with open_prompts(str(tmp_path / name), "auto") as prompts:
            lines = list(prompts)
        assert prompts.line_count == len(lines)
        return lines

    return read


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def echo(tmp_path, out):
    """Answer each line that is left with its prompt, the last first. Returns their numbers."""

    def echo(prompts=PROMPTS, settings=SETTINGS, overwrite=False):
        (tmp_path / "in.txt").write_bytes("\n".join(prompts).encode())
        with open_prompts(str(tmp_path / "in.txt"), "auto") as file, open_results(out, settings, overwrite) as results:
            left = list(results.resume(file))
            for line in reversed(left):
                results.add(line, {"text": line.record["prompt"]})
        return [line.number for line in left]

    return echo


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_however_a_file_is_saved_it_has_the_same_lines(read, encoding, newline):
    clean = [(line.number, line.record, line.digest) for line in read("\n".join(PROMPTS).encode())]
    assert [record for _, record, _ in clean] == [{"prompt": prompt} for prompt in PROMPTS]
    for texts in (PROMPTS, [json.dumps({"prompt": prompt}) for prompt in PROMPTS]):
        content = ("\n" + " \n \n".join(texts)).replace("\n", newline).encode(encoding)
        assert [(line.number, line.record, line.digest) for line in read(content)] == clean


def test_a_line_that_cannot_be_read_spoils_no_other(read):
    lines = read(b'{"prompt": "a"\n{"prompt": "na\xefve"}\n[1]\n{"prompt": "b", "id": NaN}')
    for line, cause in zip(lines, ["not one JSON value", "not text", "neither a JSON object"], strict=False):
        assert cause in line.problem
    assert (lines[3].problem, lines[3].record) == (None, {"prompt": "b", "id": None})


def test_prose_that_is_taken_for_json_is_told_the_option(read):
    prose, broken = read(b'Mend this:\n{"a": 1')
    assert prose.problem.endswith("For plain text, pass --format text.")
    assert "--format" not in broken.problem


def test_infinity_is_not_taken_for_a_missing_value(read):
    (line,) = read(b'{"prompt": "a", "temperature": Infinity}')
    assert "has Infinity" in line.problem


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n \n", "is empty"),
        (b'[\n  {"prompt": "a"}\n]', "one JSON document"),
        (b'[{"prompt": "a"}]', "one JSON document"),
        (b"PK\3\4\xff and so on", "not text"),
    ],
)
def test_a_file_that_is_no_list_of_prompts_is_refused(read, content, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        read(content)


def test_an_output_that_is_cut_anywhere_is_completed(echo, out):
    echo()
    whole = out.read_bytes()
    assert [json.loads(line)["text"] for line in whole.decode().splitlines()] == PROMPTS
    for cut in [whole[:size] for size in range(0, len(whole) + 1, 3)] + [whole[:-1], whole[:-9] + b"\0" * 9, whole]:
        out.write_bytes(cut)
        assert echo() == [1, 2, 3][cut.count(b"\n") :]
        assert out.read_bytes() == whole
    assert echo([*PROMPTS, "One more"]) == [4]


def test_an_output_of_format_1_is_continued(echo, out):
    header = '"batch": {"format": 1, "settings": {"model": "tiny", "seed": 1}}'
    out.write_text(f'{{"line": 1, "text": "Hello", "digest": "84e776c34c85", {header}}}\n')
    assert echo(["Hi", "Bye"]) == [2]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"prompts": [PROMPTS[0], "Another", PROMPTS[2]]}, "another input: its line 2"),
        ({"prompts": PROMPTS[:2]}, "another input: its line 3"),
        ({"settings": SETTINGS | {"seed": 2}}, "--seed was 1, and now is 2"),
        ({"settings": SETTINGS | {"top_k": 2}}, "--top-k was not given, and now is 2"),
        ({"settings": {"model": "tiny"}}, "--seed was 1, and now is not given"),
    ],
)
def test_the_output_of_another_batch_is_replaced_only_on_request(echo, out, changes, cause):
    echo()
    before = out.read_bytes()
    with pytest.raises(InvalidRequestError, match=cause):
        echo(**changes)
    assert out.read_bytes() == before
    assert echo(**changes, overwrite=True)[0] == 1


@pytest.mark.parametrize("content", [b"notes", b"notes\n", b'{"text": "a"}', b'{"line": 1, "text": "a"}\n', b"\xff\n"])
def test_a_file_that_is_something_else_is_left_alone(echo, out, content):
    out.write_bytes(content)
    with pytest.raises(InvalidRequestError, match="is not a batch's output"):
        echo()
    assert out.read_bytes() == content


def test_two_runs_cannot_both_write(echo, out):
    echo()
    before = out.read_bytes()
    with open_results(out, SETTINGS, overwrite=False), pytest.raises(InvalidRequestError, match="Another batch"):
        echo(overwrite=True)
    assert out.read_bytes() == before


@pytest.mark.parametrize(("size", "record", "expected"), [(1, {}, 8), (1, {"n": 2}, 4), (20_000_000, {}, 2)])
def test_a_slow_line_holds_up_no_other_and_few_are_open_at_once(size, record, expected):
    lines = (PromptLine(number=number, size=size, record=record, digest="") for number in range(1, 101))
    begun, ended, open_counts = [], [], []
    last_has_ended = asyncio.Event()

    async def answer(line):
        begun.append(line.number)
        open_counts.append(len(begun) - len(ended))
        await (last_has_ended.wait() if line.number == 1 else asyncio.sleep(0))
        if line.number == 100:
            last_has_ended.set()

    asyncio.run(answer_all(lines, answer, lambda line, _: ended.append(line.number), concurrency=8))
    assert (ended, max(open_counts)) == ([*range(2, 101), 1], expected)


def test_a_failure_of_the_cluster_ends_the_other_lines():
    async def answer(line):
        if line.number == 2:
            raise ShardctlError("It is gone.")
        await asyncio.Event().wait()

    lines = (PromptLine(number=number, size=1, record={}, digest="") for number in range(1, 101))
    with pytest.raises(ShardctlError, match="Line 2 was not answered"):
        asyncio.run(answer_all(lines, answer, pytest.fail, concurrency=8))
