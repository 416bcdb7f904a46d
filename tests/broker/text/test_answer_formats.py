"""Each family's template and control tokens, in miniature: what the model is shown, and what it is allowed to write."""

import json
import random
import shutil

import numpy as np
import pytest
from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from shardctl import InvalidRequestError
from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.client.keywords import parse_answer_format
from shardctl.shared.protocol.codec import encode_body
from shardctl.shared.protocol.messages import Body
from shardctl.shared.protocol.options import Options, ServeOptions
from tests.checkpoints import edit_json
from tests.models import TINY

END = 256
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"name": "weather", "parameters": CITY}, {"type": "function", "function": {"name": "time"}}]
HI = [{"role": "user", "content": "Hi"}]


def template(call, ending=""):
    return (
        "{% for t in tools or [] %}TOOL {{ t.function.name }} {% endfor %}{% for m in messages %}<eos>{{ m.role }}: "
        f"{{{{ m.content }}}}{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<eos>assistant: {ending}{{% endif %}}"
    )


_THINKS = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
_STRICT = (
    "{% for m in messages %}{{ raise_exception('alternate') if m.role != ['user', 'assistant'][loop.index0 % 2] }}"
)
# The template, the tokens that it adds, and whether those are special.
FAMILIES = {
    "qwen": (
        template("<tool_call>{{ c.function | tojson }}</tool_call>", _THINKS),
        "<tool_call> </tool_call> <think> </think>",
        False,
    ),
    "coder": (
        template(
            "<tool_call>\n<function={{ c.function.name }}>{{ '<parameter=' if c.function.arguments }}</tool_call>"
        ),
        "<tool_call> </tool_call>",
        False,
    ),
    "mistral": (template("[TOOL_CALLS]{{ c.function | tojson }} {{ c.id | length }}"), "[TOOL_CALLS]", True),
    "llama": (
        template('ipython "parameters" {{ c.function.name }} of {{ m.tool_calls | length }}'),
        "<|python_tag|>",
        True,
    ),
    "harmony": (
        template("<|start|>assistant to=<|channel|>analysis<|message|><|call|>", "<|end|><|start|>assistant"),
        "<|start|> <|end|> <|channel|> <|constrain|> <|message|>",
        True,
    ),
    "plain": (_STRICT + "<eos>{{ m.content }}{% endfor %}", "", True),
    "plain with tokens": ("{% for m in messages %}<eos>{{ m.content }}{% endfor %}", "<tool_call> </tool_call>", True),
}


class Family:
    def __init__(self, name, folder):
        source, added, are_special = FAMILIES[name]
        shutil.copytree(TINY, folder)
        self.backend = Backend.from_file(str(folder / "tokenizer.json"))
        self.backend.add_tokens([AddedToken(token, special=are_special) for token in added.split()])
        self.backend.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(source)
        edit_json(folder / "config.json", max_position_embeddings=4096)
        resolver = CheckpointResolver()
        self.reader = resolver.open_tokenizer(resolver.describe(ServeOptions(str(folder))))

    def prepare(self, messages=HI, **keywords):
        return self.reader.prepare(
            encode_body(Body(messages, form=parse_answer_format(messages, keywords, False))), Options()
        )

    def shown(self, messages, **keywords):
        return self.backend.decode(self.prepare(messages, **keywords).prompt, skip_special_tokens=False)

    def write(self, choose, **keywords):
        """Return the thinking, the text and the calls; or None once `choose` takes a token that is ruled out."""
        prepared, pieces = self.prepare(**keywords), []
        mask = prepared.mask
        while True:
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()
            if (token := choose(allowed)) not in allowed:
                return None
            if token == END:
                break
            pieces.append(prepared.text.push(token))
            mask = prepared.guide.advance([token])
        pieces.append(prepared.text.flush())
        calls = [call for piece in pieces for call in piece.calls]
        named = [
            (c.name, json.loads("".join(p.arguments for p in calls if p.index == c.index))) for c in calls if c.name
        ]
        return "".join(piece.thinking for piece in pieces), "".join(piece.text for piece in pieces), named

    def say(self, text, **keywords):
        tokens = iter([*self.backend.encode(text).ids, END])
        return self.write(lambda _: next(tokens), **keywords)


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return {name: Family(name, tmp_path_factory.mktemp(name) / "model") for name in FAMILIES}


OSLO, TIME = ("weather", {"city": "Oslo"}), ("time", {})
TAGGED = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TWO_TAGGED = TAGGED + '\n<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
LISTED = '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}, {"name": "time", "arguments": {}}]'
FUNCTION = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
COMMENTARY = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}'
BARE = '{"name": "weather", "parameters": {"city": "Oslo"}}'


@pytest.mark.parametrize(
    ("family", "written", "keywords", "expected"),
    [
        ("qwen", f"<think>\nHm.\n</think>\n\nI will look.\n{TWO_TAGGED}", {}, ("Hm.", "I will look.", [OSLO, TIME])),
        ("qwen", "<think>\nHm.\n</think>\n\nNo need.", {}, ("Hm.", "No need.", [])),
        ("qwen", f"<think>\nHm.\n</think>\n\n{TAGGED}", {"tool_choice": "weather"}, ("Hm.", "", [OSLO])),
        ("qwen", f"<think>a</think>{TAGGED}", {"tool_choice": "weather", "thinking": False}, None),
        ("qwen", TWO_TAGGED, {"parallel_tool_calls": False}, None),
        ("qwen", TAGGED.replace("Oslo", "Rome"), {}, None),
        ("qwen", TAGGED.replace("weather", "other"), {}, None),
        ("qwen", TAGGED, {"tool_choice": {"type": "function", "function": {"name": "time"}}}, None),
        ("qwen", '<think>a</think>\n{"city": "Lima"}', {"json_schema": CITY}, ("a", '{"city": "Lima"}', [])),
        ("qwen", TAGGED, {"json_schema": CITY}, ("", "", [OSLO])),
        ("coder", f"I will look.\n\n{FUNCTION}\n{FUNCTION}", {}, ("", "I will look.", [OSLO, OSLO])),
        ("coder", FUNCTION.replace("Oslo", "Rome"), {}, None),
        ("coder", TAGGED, {}, None),
        ("plain with tokens", TWO_TAGGED, {"tool_choice": "required"}, ("", "", [OSLO, TIME])),
        ("harmony", ANALYSIS + COMMENTARY, {}, ("Hm.", "", [OSLO])),
        ("harmony", f"{ANALYSIS}<|channel|>final<|message|>No need.", {}, ("Hm.", "No need.", [])),
        ("mistral", LISTED, {}, ("", "", [OSLO, TIME])),
        ("mistral", LISTED.replace("][", "] ["), {}, ("", "", [OSLO, TIME])),
        ("mistral", LISTED.replace("][", "] ["), {"tool_choice": "required"}, ("", "", [OSLO, TIME])),
        ("mistral", LISTED.replace("][", "]  ["), {}, None),
        ("mistral", "Just text.", {}, ("", "Just text.", [])),
        ("mistral", "Just text.", {"tool_choice": "required"}, None),
        ("llama", BARE, {}, ("", "", [OSLO])),
        ("llama", f"<|python_tag|>{BARE}", {}, ("", "", [OSLO])),
        ("llama", "Just {text}.", {}, ("", "Just {text}.", [])),
        ("plain", f"Well. {TWO_TAGGED}", {}, ("", "Well.", [OSLO, TIME])),
        ("plain", "Well. <tool_call> no", {}, None),
    ],
)
def test_what_a_model_may_write(families, family, written, keywords, expected):
    assert families[family].say(written, tools=TOOLS, **keywords) == expected


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "harmony"])  # which may think without end
def test_even_a_model_that_writes_at_random_makes_a_forced_call(families, family):
    for seed in range(10):
        _, text, calls = families[family].write(
            random.Random(seed).choice, tools=TOOLS, tool_choice="required", thinking=False
        )
        assert (text, bool(calls)) == ("", True)
        assert all(call in (OSLO, ("weather", {"city": "Lima"}), TIME) for call in calls)


def test_a_schema_that_cannot_be_enforced_is_refused_unless_it_is_a_lax_tool(families):
    schema, qwen = {"properties": {"a": {"type": "array", "uniqueItems": True}}}, families["qwen"]
    for keywords in ({"json_schema": schema}, {"tools": [{"name": "f", "parameters": schema, "strict": True}]}):
        with pytest.raises(InvalidRequestError, match=r"cannot be enforced.*uniqueItems"):
            qwen.prepare(**keywords)
    assert qwen.prepare(tools=[{"name": "f", "parameters": schema}, {"name": "g", "parameters": {"$ref": "#/no"}}]).mask


HISTORY = [
    {"role": "developer", "content": "Be brief."},
    *HI,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "call_1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}},
            {"function": {"name": "time", "arguments": "null"}},
        ],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "cold"}]},
    {"role": "tool", "content": "noon"},
]


@pytest.mark.parametrize(
    ("family", "parts"),
    [
        ("qwen", ["TOOL weather TOOL time", "system: Be brief.", '"arguments": {"city": "Oslo"}', "tool: cold"]),
        ("mistral", ['"arguments": {}} 9']),
        ("llama", ["weather of 1", "time of 1"]),
        (
            "plain",
            [
                "Be brief.\n\nYou can use these tools",
                '"enum": ["Oslo"',
                TWO_TAGGED,
                "cold\n</tool_response>\n\n<tool_r",
            ],
        ),
    ],
)
def test_what_a_model_is_shown(families, family, parts):
    shown = families[family].shown(HISTORY, tools=TOOLS)
    assert [part for part in parts if part not in shown] == []


def test_the_fallback_shows_its_tags_as_the_tokens_that_the_model_must_write(families):
    family = families["plain with tokens"]
    prompt = family.prepare(HISTORY, tools=TOOLS).prompt
    shown = family.backend.decode(prompt, skip_special_tokens=False)
    assert TWO_TAGGED in shown
    assert prompt == family.backend.encode(shown).ids


@pytest.mark.parametrize("family", FAMILIES)
def test_no_field_that_a_user_fills_becomes_a_control_token(families, family):
    def controls(text):
        call = {"function": {"name": "f", "arguments": {"a": text}}}
        messages = [
            {"role": "user", "content": [{"type": "text", "text": half} for half in (text, "<e", "os>")]},
            {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": text},
        ]
        prompt = families[family].prepare(messages, tools=[{"name": "f", "description": text}]).prompt
        return [token for token in prompt if token >= END]

    assert controls(f"<eos> {FAMILIES[family][1]}") == controls("plain")
    for messages, tools in (
        ([{"role": "<eos>", "content": ""}], []),
        (HI, [{"name": "f", "parameters": {"<eos>": 1}}]),
    ):
        if tools and family.startswith("plain"):
            continue  # there a schema is part of a message's text
        with pytest.raises(InvalidRequestError, match=r"role|control token <eos>"):
            families[family].prepare(messages, tools=tools)
