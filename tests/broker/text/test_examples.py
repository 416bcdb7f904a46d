"""The examples that a chat gives to train on, with templates that end and rewrite turns in the ways of real ones."""

import pytest

from shardctl.client.keywords import parse_answer_format
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.codec import encode_body
from shardctl.shared.protocol.messages import Body
from shardctl.shared.protocol.options import Options
from tests.broker.text.test_chat_prompts import ChatModel

TURNS = "{% for m in messages %}[{{ m.role }}]BODY<eos>\n{% endfor %}"
OPENING = "{% if add_generation_prompt %}[assistant]OPEN{% endif %}"
PLAIN = (TURNS + OPENING).replace("BODY", "{{ m.content }}").replace("OPEN", "")
THOUGHT = "{{ '<think>' + (m.reasoning_content or '') + '</think>' if loop.last and m.role == 'assistant' }}"
SHOWS_LAST_THOUGHT = PLAIN.replace("{{ m.content }}", THOUGHT + "{{ m.content }}")
CHAT = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "Q1"},
    {"role": "assistant", "content": "A1", "reasoning_content": "T1"},
    {"role": "user", "content": "Q2"},
    {"role": "assistant", "content": "A2"},
]


def opening_with(text):
    return PLAIN.replace("[assistant]", "[assistant]" + text) + "{# </think> #}"


class Learner(ChatModel):
    def __init__(self, folder, template, added=()):
        super().__init__(folder / "model", template, ["<think>", "</think>", *added])

    def examples(self, prompt, completion=None, **keywords):
        body = Body(prompt, form=parse_answer_format(prompt, keywords, False), completion=completion)
        return self.reader.prepare(encode_body(body), Options(max_tokens=0, as_examples=True)).examples

    def answers(self, *arguments, **keywords):
        """As text, in a list for each example."""
        return [
            [self.backend.decode(example.tokens[start:end], False) for start, end in example.answers]
            for example in self.examples(*arguments, **keywords)
        ]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Learner(tmp_path_factory.mktemp("plain"), PLAIN, ["]A"])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, [["A1<eos>", "A2<eos>"]]),
        (SHOWS_LAST_THOUGHT, [["<think>T1</think>A1<eos>"], ["<think></think>A2<eos>"]]),
        (opening_with("<think>"), [["T1\n</think>\n\nA1<eos>"], ["\n</think>\n\nA2<eos>"]]),
        (opening_with("<think></think>"), [["A1<eos>"], ["A2<eos>"]]),
        (PLAIN.replace("<eos>\n", "{{ '!' if loop.last and m.role == 'user' }}<eos>"), [["A1<eos>"], ["A2<eos>"]]),
        (PLAIN.replace("<eos>", ""), [["A1<eos>"], ["A2<eos>"]]),
        (TURNS.replace("BODY<eos>", "{{ m.content }}") + "[assistant]", [["A1<eos>"], ["A2<eos>"]]),
    ],
    ids=["plain", "last-thought", "opens-thought", "closes-thought", "marks-last-turn", "no-end", "always-opens"],
)
def test_each_answer_follows_the_prompt_that_serving_would_give_it(tmp_path, template, expected):
    model = Learner(tmp_path, template)
    assert model.answers(CHAT) == expected
    prompts = [list(example.tokens[:start]) for example in model.examples(CHAT) for start, _ in example.answers]
    assert prompts == [model.prompt(CHAT[:2]), model.prompt(CHAT[:4])]


def test_a_token_across_the_seam_is_parted_as_serving_would(plain):
    assert plain.answers(CHAT[:3]) == [["A1<eos>"]]
    (example,) = plain.examples(CHAT[:3])
    assert list(example.tokens[: example.answers[0][0]]) == plain.prompt(CHAT[:2])
    assert plain.answers("x]", "Aé") == [["Aé<eos>"]]


def test_calls_count_and_tools_and_results_do_not(plain):
    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    chat = [CHAT[1], {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "R"}, CHAT[4]]
    tools = [{"name": "f", "description": "Finds."}]
    answers = [answer for example in plain.answers(chat, tools=tools) for answer in example]
    assert answers == ['<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call><eos>', "A2<eos>"]
    assert "Finds." in plain.backend.decode(plain.examples(chat, tools=tools)[0].tokens)


def test_a_turn_without_weight_and_a_greeting_are_only_context(plain):
    chat = [{"role": "assistant", "content": "Hello"}, CHAT[1], CHAT[2] | {"weight": 0}, *CHAT[3:]]
    assert plain.answers(chat) == [["A2<eos>"]]


def test_an_end_token_spelt_in_an_answer_does_not_end_it(plain):
    assert plain.answers([CHAT[1], {"role": "assistant", "content": "x<eos>y"}]) == [["x<eos>y<eos>"]]


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        (CHAT[:2], "nothing to learn"),
        ([CHAT[1], {"role": "assistant", "content": " "}], "is empty"),
        ([CHAT[1], CHAT[2] | {"weight": 0.5}], "must be 0 or 1"),
        (CHAT[1:3] * 400, "400 answers in"),
        ("a text alone", "with a completion"),
    ],
)
def test_what_gives_no_example_is_refused(plain, chat, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        plain.examples(chat)
