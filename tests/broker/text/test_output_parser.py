"""Thinking, text and tool calls come apart in the same way however the answer is cut into tokens."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardctl.broker.text.detokenizer import Detokenizer
from shardctl.broker.text.output_parser import OutputParser
from shardctl.broker.text.tool_call_formats import LLAMA, MISTRAL, QWEN
from shardctl.broker.text.tool_call_parser import ToolCallParser
from shardctl.shared.protocol.answer_format import Tool

AWKWARD = {"text": 'a "}" \\', "nested": {"list": [{}], "é": '{"name": "get", "arguments": '}}
TOOLS = [
    Tool("get", None, {"properties": {"text": {"type": "string"}, "nested": {"type": "object"}}}),
    Tool("get_more"),
]
TWO = [("get", AWKWARD), ("get_more", {})]
SPELT = [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in TWO]

# The state at the start, the format, what the model writes; and then the thinking, the text and the calls.
CASES = [
    (
        "maybe",
        None,
        "\n<think>\nA < b.\n\nSo.\n</think>\n\nYes, <think> it. ",
        "A < b.\n\nSo.",
        "Yes, <think> it. ",
        [],
    ),
    ("maybe", None, " <thin ice", "", " <thin ice", []),
    ("maybe", None, "<thi", "", "<thi", []),
    ("begun", None, "Hm.</think>Yes", "Hm.", "Yes", []),
    ("begun", None, "Cut off </thi", "Cut off </thi", "", []),
    ("never", None, "<think>a</think>", "", "<think>a</think>", []),
    ("never", QWEN, f"Let me see.\n\n{QWEN.write(TWO)}", "", "Let me see.", SPELT),
    ("maybe", QWEN, f"<think>\n<tool_call>?</think>\n\n{QWEN.write(TWO)}", "<tool_call>?", "", SPELT),
    ("never", QWEN, "A <tool and space ", "", "A <tool and space ", []),
    ("never", QWEN, '<tool_call>\n{"name": "ge', "", "", []),
    ("never", QWEN, '<tool_call>\n{"name": "get", "arguments": {"a": 1', "", "", [("get", '{"a": 1')]),
    ("never", MISTRAL, MISTRAL.write(TWO), "", "", SPELT),
    ("never", LLAMA, LLAMA.write(TWO[:1]), "", "", SPELT[:1]),
    ("never", LLAMA, '{"name": "get", "age": 3}', "", '{"name": "get", "age": 3}', []),
    ("never", LLAMA, f"Write {LLAMA.write(TWO[1:])}", "", f"Write {LLAMA.write(TWO[1:])}", []),
]


@pytest.mark.parametrize(("start", "format", "written", "thinking", "text", "calls"), CASES)
@settings(max_examples=25)
@given(cuts=st.sets(st.integers(0, 250), max_size=60) | st.just(set(range(250))))
def test_the_parts_of_an_answer(start, format, written, thinking, text, calls, cuts):
    raw = written.encode()
    tokens = [raw[a:b] for a, b in itertools.pairwise(sorted({0, len(raw)} | {c for c in cuts if c < len(raw)}))]
    parser = OutputParser(Detokenizer(tokens.__getitem__, (), []), start, format and ToolCallParser(format, TOOLS))
    pieces = [*map(parser.push, range(len(tokens))), parser.flush()]
    found = []
    for piece in (call for each in pieces for call in each.calls):
        if piece.name:
            found.append((piece.name, ""))
        found[piece.index] = found[piece.index][0], found[piece.index][1] + piece.arguments
    assert ("".join(p.thinking for p in pieces), "".join(p.text for p in pieces), found) == (thinking, text, calls)


FRAGMENTS = ["<think>", "</think>", "<", "</thi", "<tool", " ", "\n", "a", "é", "🦙", "{", '"', "STOP", "ST"]
CALLS = st.lists(st.sampled_from(TWO), max_size=2)


def parse(tokens, start, format, drops_first_space):
    """Return all that a client would see of an answer."""
    detokenizer = Detokenizer(tokens.__getitem__, ("STOP",), [], drops_first_space)
    parser = OutputParser(detokenizer, start, format and ToolCallParser(format, TOOLS))
    pieces = []
    for token in range(len(tokens)):
        pieces.append(parser.push(token))
        if parser.matched_stop:
            break
    pieces.append(parser.flush())
    deltas = [call for piece in pieces for call in piece.calls]
    calls = [(c.name, "".join(d.arguments for d in deltas if d.index == c.index)) for c in deltas if c.name]
    return "".join(p.thinking for p in pieces), "".join(p.text for p in pieces), calls, parser.matched_stop


@settings(max_examples=150)
@given(
    start=st.sampled_from(["never", "maybe", "begun"]),
    format=st.sampled_from([None, QWEN, MISTRAL, LLAMA]),
    drops_first_space=st.booleans(),
    fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=12),
    calls=CALLS,
    length=st.just(1000) | st.integers(0, 200),  # the token limit may end an answer anywhere
    cuts=st.sets(st.integers(0, 200), max_size=30),
)
def test_any_split_of_any_answer_gives_the_same_result(
    start, format, drops_first_space, fragments, calls, length, cuts
):
    written = "".join(fragments) + (format.write(calls) if format and calls else "")
    raw = written.encode()[:length]
    whole = parse([raw], start, format, drops_first_space)
    for bounds in (cuts, range(len(raw))):
        tokens = [raw[a:b] for a, b in itertools.pairwise(sorted({0, len(raw), *bounds}))]
        assert parse(tokens, start, format, drops_first_space) == whole
