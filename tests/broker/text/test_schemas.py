"""Schemas on their way to a grammar: the limits, the keywords that are passed over, and the child that tries them."""

import itertools
import json
import random
import subprocess
import sys

import numpy as np
import pytest
from llguidance import LLTokenizer

from shardctl import InvalidRequestError
from shardctl.broker.text import grammar_trial_process, grammar_trials
from shardctl.broker.text.grammar import GrammarWriter
from shardctl.broker.text.tool_call_formats import call_format
from shardctl.shared.protocol.answer_format import AnswerFormat, Tool
from tests.exhaustive import exhaustive

BYTES = LLTokenizer("byte")
WRITER = GrammarWriter(BYTES, lambda text: None, call_format(""))
HEAD, TAIL = '<tool_call>\n{"name": "f", "arguments": ', "}\n</tool_call>"
LEVEL = {"enum": ["low", "high"]}


def record(properties, **keywords):
    return {"type": "object", "properties": properties, "additionalProperties": False} | keywords


def response(schema):
    return AnswerFormat(json_schema=schema)


def forced(schema, strict=None):
    return AnswerFormat(is_chat=True, tools=(Tool("f", None, schema, strict),), tool_choice="required", only_tool="f")


def grammar_of(answer_format):
    answer_format.check()
    return WRITER.grammar(answer_format, "never")


def allowed(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def can_begin(answer_format, text):
    grammar = grammar_of(answer_format)
    previous = []
    for token in text:
        if token not in allowed(grammar.advance(previous)):
            return False
        previous = [token]
    return True


def accepts(answer_format, value):
    text = HEAD + json.dumps(value) + TAIL if answer_format.tools else json.dumps(value)
    return can_begin(answer_format, [*text.encode(), BYTES.eos_token])


def chain(length, order=1):
    links = [(f"d{index}", record({"a": {"$ref": f"#/$defs/d{index + 1}"}})) for index in range(length)]
    return {"$defs": dict(links[::order]) | {f"d{length}": {}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("make", [response, forced])
def test_a_long_chain_of_references_is_refused(make, order):
    assert accepts(make(chain(80, order)), {"a": {"a": {}}})
    with pytest.raises(InvalidRequestError, match="more than 256 levels deep"):
        make(chain(1000, order)).check()


@pytest.mark.parametrize("make", [response, forced])
def test_a_recursive_schema_is_enforced(make):
    tree = make(record({"level": LEVEL, "children": {"type": "array", "items": {"$ref": "#"}}}))
    assert accepts(tree, {"children": [{"children": [{"level": "low"}]}]})
    assert not accepts(tree, {"children": [{"children": [{"level": "none"}]}]})


def test_the_size_limit_counts_descriptions_and_leaves_room_for_a_coding_agent():
    def tools(description):
        fields = {f"field_{index}": {"type": "string", "description": "x" * 150} for index in range(8)}
        return AnswerFormat(True, tools=tuple(Tool(f"t{index}", description, record(fields)) for index in range(200)))

    assert can_begin(tools("x" * 2000), b'<tool_call>\n{"name": "t199", "arguments": {"field_7": "')
    with pytest.raises(InvalidRequestError, match="The limit is 2,000,000"):
        tools("x" * 10_000).check()


def test_a_schema_that_crashes_the_compiler_is_refused_and_the_next_is_served():
    with pytest.raises(InvalidRequestError, match="its compiler ended"):
        WRITER.grammar(response(chain(5000)), "never")  # not checked first, like one that the limits miss
    assert accepts(response({"const": "after a crash"}), "after a crash")


@pytest.mark.parametrize(("limit", "seconds"), [("TRIAL_CPU_SECONDS", 0.001), ("REQUEST_SECONDS", 0)])
def test_a_schema_that_takes_too_long_is_refused(monkeypatch, limit, seconds):
    monkeypatch.setattr(grammar_trials, limit, seconds)
    with pytest.raises(InvalidRequestError, match=f"more than {seconds} s to compile"):
        grammar_of(response({"enum": [f"value {index}" for index in range(50_000)]}))


def test_the_child_ends_with_its_input():
    command = [sys.executable, "-P", "-m", grammar_trial_process.__name__]
    ended = subprocess.run(command, input=b"", capture_output=True, timeout=60)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, b"", b"")


UNENFORCEABLE = [
    ({"type": "string", "maxLength": 3, "pattern": "^(?!-)[a-z-]+$"}, "abc", "abcd"),
    ({"type": "string", "maxLength": 3, "pattern": r"\ba"}, "abc", "abcd"),
    ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -5, "5"),
    ({"type": "integer", "minimum": 0, "maximum": 2**63 - 1}, 5, -5),
    ({"type": "number", "minimum": 0, "maximum": 1.7e308}, 0.5, -0.5),
    ({"type": "object", "propertyNames": {"maxLength": 9}, "additionalProperties": LEVEL}, {"a": "low"}, {"a": 1}),
    ({"type": "array", "items": {"anyOf": [{"type": "string", "pattern": "(?=a)"}, {"type": "null"}]}}, ["a"], [1]),
    (record({}, patternProperties={"^(?!_)": {}}), {"a": 1}, 1),
    ({"type": "string", "required": True}, "a", 1),
    ({"type": "string", "$ref": "#/$defs/missing"}, "a", 1),
]


@pytest.mark.parametrize(("field", "good", "bad"), UNENFORCEABLE)
def test_only_the_keyword_that_cannot_be_enforced_is_passed_over(field, good, bad):
    tool = forced(record({"level": LEVEL, "pattern": field}, required=["level"]))
    assert accepts(tool, {"level": "low", "pattern": good})
    assert not accepts(tool, {"level": "low", "pattern": bad})
    assert not accepts(tool, {"PARAMETER": "VALUE"})


@pytest.mark.parametrize("make", [response, lambda schema: forced(schema, strict=True)])
def test_a_refusal_names_the_field_and_the_pattern(make):
    with pytest.raises(InvalidRequestError, match=r"pattern `\^\(\?!-\)a` at #/properties/to: look-around"):
        grammar_of(make(record({"level": LEVEL, "to": {"type": "string", "pattern": "^(?!-)a"}})))


def test_a_closed_object_offers_another_key_only_if_its_patterns_have_one():
    def closed(pattern):
        return response(record({"n": {"type": "integer"}}, patternProperties={pattern: {"maximum": 5}}))

    assert accepts(closed("^n$"), {"n": 5})
    assert not accepts(closed("^n$"), {"n": 6})
    assert not can_begin(closed("^n$"), b'{"n": 5,')
    assert accepts(closed("^n"), {"n": 5, "next": 4})


@pytest.mark.parametrize("required", [[], ["c"], ["c", "a"]])
def test_arguments_come_in_any_order_and_each_only_once(required):
    fields = {"a": {"type": "integer"}, "b": {"$ref": "#/$defs/level"}, "c": True}
    tool = forced(record(fields, required=required) | {"$defs": {"level": LEVEL}})
    values = {"a": 1, "b": "low", "c": 2.5}
    for count in range(4):
        for keys in itertools.permutations(values, count):
            assert accepts(tool, {key: values[key] for key in keys}) == (set(required) <= set(keys))
    assert not accepts(tool, values | {"b": "none"})
    assert not can_begin(tool, (HEAD + '{"c": 1, "a": 1, "c').encode())
    assert not can_begin(tool, (HEAD + json.dumps(values)[:-1] + ",").encode())


@pytest.mark.parametrize("count", [64, 65])
def test_a_tool_with_many_arguments_still_needs_them_all(count):
    values = {f"k{index}": 1 for index in range(count)}
    tool = forced(record({key: {"const": 1} for key in values}, required=list(values)))
    assert accepts(tool, values)
    assert not accepts(tool, dict(list(values.items())[:-1]))


@exhaustive
def test_a_grammar_with_too_many_symbols_is_refused_plainly():
    fields = {f"k{key}": {"type": "array", "items": {"type": "object"}} for key in range(65)}
    # Tools with the same schema would share their rules.
    tools = tuple(Tool(f"t{index}", None, record(fields | {f"own{index}": {}})) for index in range(200))
    with pytest.raises(InvalidRequestError, match="the grammar is too large"):
        grammar_of(AnswerFormat(is_chat=True, tools=tools))


def test_an_argument_that_no_value_fits_is_left_out():
    tool = forced(record({"level": LEVEL, "never": False}), strict=True)
    assert accepts(tool, {"level": "low"})
    assert not can_begin(tool, (HEAD + '{"level": "low",').encode())


def random_schema(rng, depth, has_faults):
    """Return a schema and a value of it."""
    kind = rng.choice(["object", "object", "array", "anyOf", "leaf"]) if depth else "leaf"
    if kind == "leaf":
        plain = [(LEVEL, "low"), ({"type": "integer", "minimum": 1, "maximum": 30}, 12), ({"type": "null"}, None)]
        return rng.choice(plain + [(field, good) for field, good, _ in UNENFORCEABLE if has_faults])
    if kind == "object":
        return random_record(rng, depth, has_faults)
    schema, value = random_schema(rng, depth - 1, has_faults)
    if kind == "array":
        return {"type": "array", "items": schema, "maxItems": 2}, [value]
    return {"anyOf": [schema, {"type": "boolean"}]}, value


def random_record(rng, depth, has_faults):
    names = rng.sample(["a", "ab", "type", "properties", "pattern", "x y"], rng.randint(1, 3))
    fields = {name: random_schema(rng, depth - 1, has_faults) for name in names}
    schema = record({name: field for name, (field, _) in fields.items()}, required=names[: rng.randint(0, 3)])
    if rng.random() < 0.3:
        schema["patternProperties"] = {f"^{names[0]}$": {}}
    return schema, {name: value for name, (_, value) in fields.items()}


@pytest.mark.parametrize("seed", range(20))
def test_a_tool_with_any_mix_of_keywords_takes_its_own_arguments_and_no_others(seed):
    schema, value = random_record(random.Random(seed), 3, has_faults=True)
    before = json.dumps(schema)
    assert accepts(forced(schema), value)
    assert not accepts(forced(schema), value | {"unknown": 1})
    assert json.dumps(schema) == before


@pytest.mark.parametrize("make", [response, forced])
@pytest.mark.parametrize("seed", range(20))
def test_a_model_that_writes_at_random_meets_no_dead_end(make, seed):
    rng = random.Random(seed)
    schema, _ = random_record(rng, 3, has_faults=False)
    grammar, written = grammar_of(make(schema)), []
    while (token := rng.choice(allowed(grammar.advance(written[-1:])))) != BYTES.eos_token:
        written.append(token)
    value = json.loads(bytes(written).decode().removeprefix(HEAD).removesuffix(TAIL))
    assert set(schema["required"]) <= set(value) <= set(schema["properties"])
