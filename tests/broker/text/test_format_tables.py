"""Every row of the tables of formats: its grammar lets through what it writes, and its parser reads that back."""

import itertools
import json
import re

import pytest

from shardctl import InvalidRequestError
from shardctl.broker.text import tool_call_formats
from shardctl.broker.text.thinking_formats import THINKING_FORMATS, thinking_format
from shardctl.broker.text.tool_call_formats import (
    DEEPSEEK_V3,
    FALLBACK,
    GEMMA_4,
    HARMONY,
    KIMI_K2,
    MINICPM,
    QWEN,
    QWEN_CODER,
    SEED,
    ToolCallFormat,
)
from shardctl.shared.protocol.answer_format import AnswerFormat, Tool
from tests.broker.text import fuzz
from tests.broker.text.scripted import ScriptedModel

ROWS = {name: row for name, row in vars(tool_call_formats).items() if isinstance(row, ToolCallFormat)}
PLACE = {"type": "object", "properties": {"x": {"type": "integer"}, "y": {"type": "integer"}}, "required": ["y"]}
FIELDS = {"text": {"type": "string"}, "level": {"enum": ["low", "high"]}, "place": PLACE}
TOOLS = (Tool("get", None, {"properties": FIELDS, "required": ["level"]}), Tool("get_more"))
GET = ("get", {"place": {"y": 1, "x": 2}, "level": "low", "text": 'é "1"\n}<b>\\'})
ANY_TOOL = AnswerFormat(is_chat=True, tools=TOOLS)


def parsed(result):
    return result and (*result[:2], [(name, json.loads(arguments)) for name, arguments in result[2]])


def forced(properties, strict=None):
    return AnswerFormat(
        is_chat=True, tools=(Tool("f", None, {"properties": properties}, strict),), tool_choice="required"
    )


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_a_row_enforces_and_parses_its_own_calls(row, has_tokens):
    model = ScriptedModel(row, has_tokens)
    calls = [GET] if row.between is None else [GET, ("get_more", {}), GET]
    text = "I will look." if row.marker else ""
    assert parsed(model.say(ANY_TOOL, text + row.write(calls))) == ("", text, calls)
    assert model.say(ANY_TOOL, "No need.") == ("", "No need.", [])
    for wrong in ({}, {"level": "none"}, {"level": "low", "other": 1}, {"level": "low", "place": {"x": 1}}):
        assert model.say(ANY_TOOL, row.write([("get", wrong)])) is None
    assert model.say(ANY_TOOL, row.write([("other", {})])) is None


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_a_template_with_a_rows_signs_is_given_that_row(row):
    template = "" if row is FALLBACK else " ".join(["tools tool_calls", *row.signs])
    assert tool_call_formats.call_format(template) is row


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("row", THINKING_FORMATS, ids=lambda row: row.start)
def test_a_thought_comes_apart_from_an_answer_under_a_schema(row, has_tokens):
    model, schema = ScriptedModel(QWEN, has_tokens, row), AnswerFormat(is_chat=True, json_schema=PLACE)
    answer = row.before_answer + '{"y": 1}' + row.after_answer
    assert model.say(schema, f"{row.start}Hm.{row.end}{answer}", "maybe") == ("Hm.", '{"y": 1}', [])
    assert model.say(schema, f"Hm.{row.end}{answer}", "begun") == ("Hm.", '{"y": 1}', [])
    assert model.say(schema, answer, "never") == ("", '{"y": 1}', [])
    assert model.say(schema, f"{row.start}Hm.{row.end}No.", "maybe") is None


def test_a_thought_and_a_call_may_begin_with_the_same_token():
    channels = thinking_format("<|channel|>analysis<|message|>")
    model, thought = ScriptedModel(HARMONY, True, channels), f"{channels.start}Hm.{channels.end}"
    assert parsed(model.say(ANY_TOOL, thought + HARMONY.write([GET]), "maybe")) == ("Hm.", "", [GET])
    assert parsed(model.say(ANY_TOOL, HARMONY.write([GET]), "maybe")) == ("", "", [GET])
    assert model.say(ANY_TOOL, f"{thought}{channels.before_answer}No.", "maybe") == ("Hm.", "No.", [])


@pytest.mark.parametrize("has_tokens", [True, False])
def test_gpt_oss_may_name_the_recipient_before_the_channel(has_tokens):
    channels = thinking_format("<|channel|>analysis<|message|>")
    model, thought = ScriptedModel(HARMONY, has_tokens, channels), f"{channels.start}Hm.{channels.end}"
    call = ' to=functions.get<|channel|>commentary json<|message|>{"level": "low"}'
    for answer_format in (ANY_TOOL, AnswerFormat(is_chat=True, tools=TOOLS, tool_choice="required")):
        assert model.say(answer_format, thought + call, "maybe") == ("Hm.", "", [("get", '{"level": "low"}')])
        assert model.say(answer_format, call, "maybe") == ("", "", [("get", '{"level": "low"}')])
        assert model.say(answer_format, thought + call.replace("low", "none"), "maybe") is None
    text = "Write to=functions.get first."
    assert model.say(ANY_TOOL, thought + channels.before_answer + text, "maybe") == ("Hm.", text, [])


@pytest.mark.parametrize(
    ("row", "written", "name"),
    [
        (
            DEEPSEEK_V3,
            '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{"a": "```"}\n```'
            "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
            "f",
        ),
        (
            KIMI_K2,
            '<|tool_calls_section_begin|><|tool_call_begin|>functions.f:1:12<|tool_call_argument_begin|>{"a": "```"}'
            "<|tool_call_end|><|tool_calls_section_end|>",
            "f:1",
        ),
    ],
    ids=["fence", "colon"],
)
def test_a_call_may_hold_what_its_format_parts_it_with(row, written, name):
    tools = AnswerFormat(is_chat=True, tools=(Tool(name, None, {"properties": {"a": {}}}),))
    assert ScriptedModel(row).say(tools, written) == ("", "", [(name, '{"a": "```"}')])


@pytest.mark.parametrize("row", [QWEN, QWEN_CODER, GEMMA_4], ids=["json", "tags", "quotes"])
def test_more_arguments_than_can_come_in_any_order_are_still_enforced(row):
    properties = {f"k{index}": {"const": 1} for index in range(70)}
    tool = AnswerFormat(is_chat=True, tools=(Tool("f", None, {"properties": properties, "required": ["k9"]}),))
    for keys in (["k9"], ["k0", "k9", "k69"], ["k0", "k69"]):
        call = ("f", dict.fromkeys(keys, 1))
        assert parsed(ScriptedModel(row).say(tool, row.write([call]))) == (("", "", [call]) if "k9" in keys else None)


@pytest.mark.parametrize("row", [QWEN, QWEN_CODER, GEMMA_4], ids=["json", "tags", "quotes"])
def test_arguments_and_nested_keys_come_in_any_order_and_each_only_once(row):
    model = ScriptedModel(row)
    for keys, place in zip(itertools.permutations(GET[1]), itertools.cycle([{"x": 1, "y": 2}, {"y": 2, "x": 1}])):
        call = ("get", {key: place if key == "place" else GET[1][key] for key in keys})
        assert model.say(ANY_TOOL, row.write([call]))[2] == [("get", json.dumps(call[1], ensure_ascii=False))]
    assert model.say(ANY_TOOL, re.sub(r"\bx\b", "y", row.write([GET]))) is None
    twice = row.write([("get", {"level": "low", "text": "low"})]).replace("text", "level")
    assert model.say(ANY_TOOL, twice) is None


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"type": "string"}, "12", '"12"'),
        ({"type": "string"}, "\n  a\n", '"\\n  a\\n"'),
        ({"type": "string"}, "", '""'),
        ({"type": "string", "pattern": "^a+$", "maxLength": 2}, "aa", '"aa"'),
        ({"type": "string", "pattern": "^a+$", "maxLength": 2}, "aaa", None),
        ({"type": "string", "minLength": 1, "maxLength": 2000}, "a", '"a"'),
        ({"type": "string", "minLength": 1, "maxLength": 2000}, "", None),
        ({"type": "string", "minLength": 1, "maxLength": 50}, "a" * 51, None),
        ({"type": "integer"}, "12", "12"),
        ({"type": "integer"}, "twelve", None),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", "true"),
        ({"type": ["string", "null"]}, "None", "null"),
        ({"type": ["string", "null"]}, "12", '"12"'),
        ({}, "NaN", '"NaN"'),
        ({"type": "array"}, '["\\n</parameter>\\n"]', '["\\n</parameter>\\n"]'),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(schema, written, expected):
    call = QWEN_CODER.write([("f", {"a": written})])
    result = ScriptedModel(QWEN_CODER, has_tokens=False).say(forced({"a": schema}), call)
    assert result == (expected and ("", "", [("f", f'{{"a": {expected}}}')]))


@pytest.mark.parametrize("row", [QWEN, QWEN_CODER, GEMMA_4], ids=["json", "tags", "quotes"])
def test_a_closed_part_of_a_schema_rules_out_the_arguments_of_the_others(row):
    parts = [{"properties": {"a": {}}, "additionalProperties": False}, {"properties": {"b": {}}}]
    tool = AnswerFormat(is_chat=True, tools=(Tool("f", None, {"allOf": parts}),))
    assert ScriptedModel(row).say(tool, row.write([("f", {"a": 1})])) == ("", "", [("f", '{"a": 1}')])
    assert ScriptedModel(row).say(tool, row.write([("f", {"b": 1})])) is None


def test_a_long_bare_string_stays_within_the_lexers_budget():
    call = QWEN_CODER.write([("f", {"a": "text"})])
    for bounds in ({"maxLength": 2000}, {"minLength": 1, "maxLength": 2000}, {"pattern": "^[\\s\\S]{1,2000}$"}):
        tool = forced({"a": {"type": "string"} | bounds}, strict=True)
        assert ScriptedModel(QWEN_CODER, has_tokens=False).say(tool, call)[2] == [("f", '{"a": "text"}')]


def test_an_argument_whose_keywords_contradict_each_other_is_still_json():
    tool, value = forced({"a": {"type": "array", "enum": [None]}, "b": {"enum": [1]}}), ["</parameter>\n"]
    tool.tools[0].parameters["required"] = ["a"]
    assert parsed(ScriptedModel(SEED, False).say(tool, SEED.write([("f", {"a": value})])))[2] == [("f", {"a": value})]


def test_a_bare_string_is_streamed():
    pieces = [b"<tool_call>\n<function=get>\n<parameter=text>\n", b"one", b"\n", b"two", b"\n</parameter>\n</function>"]
    deltas = ScriptedModel(QWEN_CODER).deltas(TOOLS, pieces)
    assert [call.arguments for delta in deltas for call in delta.calls] == ['{"text": "', "one", "\\ntwo", '"}']


def test_a_strings_wrapper_is_no_part_of_it():
    call = MINICPM.write([("f", {"a": "<![CDATA[1 < 2]]>"})])
    assert ScriptedModel(MINICPM).say(forced({"a": {"type": "string"}}), call)[2] == [("f", '{"a": "1 < 2"}')]


def test_a_key_that_the_format_cannot_write_is_left_out_or_refused():
    model, properties = ScriptedModel(SEED), {"a>b": {}, "c": {}}
    assert model.say(forced(properties), SEED.write([("f", {"c": 1})]))[2] == [("f", '{"c": 1}')]
    assert model.say(forced(properties), SEED.write([("f", {"a>b": 1})])) is None
    with pytest.raises(InvalidRequestError, match="the key `a>b`"):
        model.say(forced(properties, strict=True), "")


@pytest.mark.parametrize("text", ["a<tool_call>b", "<eos>"])
def test_a_schema_may_spell_a_control_token(text):
    answer = ScriptedModel(QWEN).write(AnswerFormat(json_schema={"const": text}), min)
    assert answer == ("", json.dumps(text), [])


def test_a_reference_to_itself_is_passed_over_or_refused():
    model, properties = ScriptedModel(QWEN), {"a": {"$ref": "#/properties/b"}, "b": {"$ref": "#/properties/a"}}
    assert model.say(forced(properties), QWEN.write([("f", {"a": 1})]))[2] == [("f", '{"a": 1}')]
    with pytest.raises(InvalidRequestError, match="leads back to itself"):
        model.say(AnswerFormat(json_schema={"properties": properties}), "")


def test_random_schemas_are_refused_plainly_or_enforced():
    assert {fuzz.check_schema(seed) for seed in range(40)} >= {"valid", "answered", "refused"}


def test_random_answers_are_parsed_alike_however_they_are_cut():
    assert {fuzz.check_parser(seed) for seed in range(150)} == {"with calls", "without calls"}
