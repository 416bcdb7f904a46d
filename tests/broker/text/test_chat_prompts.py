"""What a chat's prompt holds, with templates that are strict or lossy in the ways of real ones."""

import re
import shutil
from datetime import date
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from shardctl.broker.core.interfaces import Boundaries
from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.broker.text import chat_template, tools_in_messages
from shardctl.broker.text.chat_messages import normalise_messages
from shardctl.broker.text.tokenizer import Tokenizer
from shardctl.broker.text.tool_call_formats import DEEPSEEK_V3, HARMONY, KIMI_K2
from shardctl.client.keywords import parse_answer_format
from shardctl.shared.checkpoint.sources import open_container, pin
from shardctl.shared.errors import ContextLengthError, InvalidRequestError
from shardctl.shared.protocol.answer_format import AnswerFormat
from shardctl.shared.protocol.codec import encode_body
from shardctl.shared.protocol.messages import Body
from shardctl.shared.protocol.options import Options, ServeOptions
from tests.checkpoints import edit_json
from tests.models import REFERENCE, REWRITING_TEMPLATE, TINY
from tests.reference import check_templates

# Wants turns to alternate, not counting calls and results, and shows the system prompt only in a final user turn.
LOSSY = """
{%- set turns = messages[1:] if messages[0].role == 'system' else messages %}
{%- for m in turns if m.role != 'tool' and not m.tool_calls %}
{{- raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') }}
{%- endfor %}
{%- for m in turns %}{{ m.role }}(
{%- if loop.last and m.role == 'user' and turns != messages %}{{ messages[0].content + '\n\n' }}{% endif %}
{{- '[TOOL_CALLS]' if m.tool_calls else m.content }}){% endfor %}{# tools #}"""
# Finds a past answer's thinking in its text, and shows only that of the last turn.
THINKING = """
{%- for m in messages %}
{%- set parts = [m.reasoning_content, m.content] if m.reasoning_content is string else m.content.split('</think>') %}
{%- if loop.last and parts[1:] %}<think>{{ parts[0].replace('<think>', '').strip() }}</think>{% endif %}
{{- parts[-1].lstrip() }}<eos>{% endfor %}"""


class ChatModel:
    def __init__(self, folder, template, added=(), checkpoint=TINY):
        shutil.copytree(checkpoint, folder)
        self.backend = Backend.from_file(str(folder / "tokenizer.json"))
        self.backend.add_tokens([AddedToken(token, special=False) for token in added])
        self.backend.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(template)
        edit_json(folder / "config.json", max_position_embeddings=4096)
        resolver = CheckpointResolver()
        self.reader = resolver.open_tokenizer(resolver.describe(ServeOptions(str(folder))))

    def prepare(self, messages, continues=False, **keywords):
        body = Body(messages, form=parse_answer_format(messages, keywords, continues))
        return self.reader.prepare(encode_body(body), Options())

    def prompt(self, messages, **keywords):
        return self.prepare(messages, **keywords).prompt

    def shown(self, messages, **keywords):
        return self.backend.decode(self.prompt(messages, **keywords), skip_special_tokens=False)


@pytest.fixture(scope="module")
def lossy(tmp_path_factory):
    return ChatModel(tmp_path_factory.mktemp("lossy") / "model", LOSSY, ["-" * 50])


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments):
    return turn("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": arguments}}])


SYSTEM, USER, ANSWER, RESULT = turn("system", "S"), turn("user", "U"), turn("assistant", "A"), turn("tool", "R")
CALL = call("{}")


@pytest.mark.parametrize("length", [100_000, 220_000])  # the first would fit if it were all of the longest token
@pytest.mark.parametrize(
    "request_with",
    [
        lambda text: ([turn("user", text)], []),
        lambda text: ([USER, call(f'{{"a": "{text}"}}'), RESULT], []),
        lambda text: ([USER, call({"a": [{text: 1}]}), RESULT], []),
        lambda text: ([USER, turn("assistant", "A", reasoning_content=text), USER], []),
        lambda text: ([USER], [{"name": "f", "description": text}]),
        lambda text: ([USER], [{"name": "f", "parameters": {"title": text}}]),
    ],
    ids=["content", "arguments", "parsed arguments", "thinking", "description", "schema"],
)
def test_all_text_counts_toward_the_limit_before_it_is_parsed_or_rendered(lossy, monkeypatch, request_with, length):
    monkeypatch.delattr(tools_in_messages, "_arguments_object")
    monkeypatch.delattr(Tokenizer, "encode_chat")
    messages, tools = request_with("x" * length)
    with pytest.raises(ContextLengthError, match="characters, at least"):
        lossy.prompt(messages, tools=tools)


def test_a_long_text_of_few_tokens_is_not_refused(lossy):
    assert len(lossy.prompt([turn("user", "-" * 100_000)])) == 2000 + len("user()")


@pytest.mark.parametrize(
    ("messages", "shown"),
    [
        ([SYSTEM, USER], "user(S\n\nU)"),
        ([SYSTEM, USER, CALL, RESULT], "user(S\n\nU)assistant([TOOL_CALLS])tool(R)"),
        ([SYSTEM, CALL, RESULT], "user(S)assistant([TOOL_CALLS])tool(R)"),
        ([SYSTEM, USER, CALL, RESULT, USER], "user(S\n\nU)assistant([TOOL_CALLS])tool(R)assistant()user(U)"),
        ([ANSWER, USER], "user()assistant(A)user(U)"),
        ([SYSTEM, ANSWER, USER], "user(S)assistant(A)user(U)"),
        ([CALL, RESULT, ANSWER, USER], "user()assistant([TOOL_CALLS])tool(R)assistant(A)user(U)"),
    ],
)
def test_a_strict_template_shows_every_turn_in_any_order(lossy, messages, shown):
    assert lossy.shown(messages) == shown


def test_a_template_that_refuses_an_empty_answer_still_keeps_the_system_role(tmp_path):
    alternation = LOSSY[: LOSSY.index("{%- for m in turns %}")]
    content = "'[TOOL_CALLS]' if m.tool_calls else m.content or raise_exception('empty')"
    shows = "{%- for m in messages %}{{ m.role }}({{ " + content + " }}){% endfor %}"
    model = ChatModel(tmp_path / "model", alternation + shows + "{# tools #}")
    shown = "system(S)user(U)assistant([TOOL_CALLS])tool(R)assistant(...)user(U)"
    assert model.shown([SYSTEM, USER, CALL, RESULT, USER]) == shown


def test_the_system_prompt_reaches_an_answer_that_has_been_begun(lossy):
    shown = lossy.shown([SYSTEM, USER, ANSWER, USER, ANSWER], continues=True)
    assert shown == "user(U)assistant(A)user(S\n\nU)assistant(A"


def test_thinking_in_the_text_of_a_past_answer_is_shown_as_the_template_means_it(tmp_path):
    model = ChatModel(tmp_path / "model", THINKING, ["<think>", "</think>"])
    answer = turn("assistant", "<think>\nHm.\n</think>\n\nA")
    expected = "U<eos>A<eos>U<eos><think>Hm.</think>A<eos>"
    assert model.prompt([USER, answer, USER, answer]) == model.backend.encode(expected).ids


def test_only_the_tags_of_a_thought_that_begins_a_past_answer_are_tokens(tmp_path):
    template = "{% for m in messages %}{{ m.content }}|{% endfor %}{{ '</think>' if false }}{{ '<think>' if false }}"
    model = ChatModel(tmp_path / "model", template, ["<think>", "</think>"])
    start, end = map(model.backend.token_to_id, ("<think>", "</think>"))

    def tags(*messages):
        assert model.shown(list(messages)) == "".join(f"{message['content']}|" for message in messages)
        return [token for token in model.prompt(list(messages)) if token in (start, end)]

    thought = "<think>a<think>b</think>c</think>"
    assert tags(*[USER, turn("assistant", thought)] * 130) == [start, end] * 130
    assert tags(USER, turn("assistant", "a</think>b")) == [end]
    assert tags(turn("user", thought), turn("assistant", f"Write {thought}")) == []


def test_the_check_of_templates_tells_equal_prompts_from_fuller_and_different_ones(tmp_path, capsys):
    plain = "{% for m in messages %}<turn>{{ m.content }}{% endfor %}"
    (tmp_path / "plain.jinja").write_text(plain)
    assert check_templates.main([str(tmp_path)]) == 0
    assert capsys.readouterr().out.endswith("4 same, 3 fuller\n")
    (tmp_path / "plain.jinja").write_text(plain + "{{ tools }}{{ messages | map(attribute='tool_calls') | list }}")
    assert check_templates.main([str(tmp_path)]) == 1


@pytest.mark.parametrize(("given", "is_kept"), [("a1B2c3D4e", True), ("call_1", False), (None, False)])
def test_a_calls_id_is_made_nine_letters_and_digits_unless_it_is(given, is_kept):
    [result] = normalise_messages([RESULT | {"tool_call_id": given}])
    assert re.fullmatch("[A-Za-z0-9]{9}", result["tool_call_id"])
    assert (result["tool_call_id"] == given) == is_kept


@pytest.fixture(scope="module")
def dated(tmp_path_factory):
    template = "{{ date_string or 'long ago' }}|{{ style }}|{{ enable_thinking }}"
    return ChatModel(tmp_path_factory.mktemp("dated") / "model", template)


def test_a_template_is_given_the_date_and_the_requests_variables(dated, monkeypatch):
    monkeypatch.setattr(chat_template, "date", SimpleNamespace(today=lambda: date(2031, 3, 4)))
    assert dated.shown([USER]) == "04 Mar 2031||"
    given = {"date_string": "today", "style": "terse", "enable_thinking": True}
    assert dated.shown([USER], chat_template_kwargs=given) == "today|terse|True"
    assert dated.shown([USER], chat_template_kwargs=given, thinking=False) == "today|terse|False"


def test_a_control_token_in_a_variable_stays_text(dated):
    assert dated.backend.token_to_id("<eos>") not in dated.prompt([USER], chat_template_kwargs={"style": "<eos>"})


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"chat_template": "Another"}, "cannot set chat_template"),
        ({"tokenize": False}, "cannot set tokenize"),
        ({"messages": []}, "cannot set messages"),
        ({"style": {"<eos>": 1}}, "holds the control token <eos>"),
        ({"style": "x" * 100_000}, "characters, at least"),
    ],
)
def test_variables_that_would_do_more_than_fill_the_template_are_refused(dated, given, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        dated.prompt([USER], chat_template_kwargs=given)


def calls(*names, **more):
    listed = [{"id": f"id of {name}", "function": {"name": name, "arguments": {"n": 1}}} for name in names]
    return turn("assistant", more.pop("content", ""), tool_calls=listed, **more)


def result(name):
    return turn("tool", name.upper(), tool_call_id=f"id of {name}")


def showing(row, fields):
    """A template of this row, which shows each message as its role's initial and these fields."""
    signs = " ".join(["tools tool_calls", *row.signs])
    return f"{{# {signs} #}}{{% for m in messages %}}{{{{ m.role[0] }}}}({fields}){{% endfor %}}"


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    fields = "{{ m.thinking }}|{{ m.content }}|{{ m.tool_calls[0].function.name if m.tool_calls }}"
    template = "{# <|channel|>analysis<|message|> #}{{ reasoning_effort }}" + showing(HARMONY, fields)
    return ChatModel(tmp_path_factory.mktemp("harmony") / "model", template)


def test_where_a_message_holds_one_call_each_result_follows_its_own(harmony):
    shown = harmony.shown([USER, calls("f", "g", reasoning_content="Hm."), result("g"), result("f")])
    assert shown == "u(|U|)a(Hm.||f)t(|F|)a(||g)t(|G|)"


def test_text_before_a_call_joins_its_thinking_until_the_next_question(harmony):
    chat = [USER, calls("f", content="I will look.", reasoning_content="Hm."), result("f")]
    assert harmony.shown(chat) == "u(|U|)a(Hm.\n\nI will look.||f)t(|F|)"
    assert harmony.shown([*chat, USER]) == "u(|U|)a(|I will look.|f)t(|F|)u(|U|)"


def test_a_model_that_must_think_is_asked_for_the_least_effort_instead(harmony):
    assert harmony.shown([USER], thinking=True) == "u(|U|)"
    assert harmony.shown([USER], thinking=False) == "lowu(|U|)"
    assert harmony.shown([USER], thinking=False, chat_template_kwargs={"reasoning_effort": "high"}) == "highu(|U|)"


def test_thinking_is_switched_under_deepseeks_name_too(tmp_path):
    model = ChatModel(tmp_path / "model", "{# </think> #}is {{ thinking }}")
    assert [model.shown([USER], thinking=is_on) for is_on in (None, True, False)] == ["is ", "is True", "is False"]
    assert model.shown([USER], chat_template_kwargs={"enable_thinking": True}) == "is True"


def test_kimi_is_shown_its_own_ids(tmp_path):
    fields = "{{ m.tool_call_id }}{{ m.content }}{{ (m.tool_calls or []) | join(' ', attribute='id') }}"
    model = ChatModel(tmp_path / "model", showing(KIMI_K2, fields))
    shown = model.shown([calls("f", "g"), result("g"), result("f"), calls("f"), result("f")])
    assert shown == "a(functions.f:0 functions.g:1)t(functions.f:0F)t(functions.g:1G)a(functions.f:2)t(functions.f:2F)"


def test_deepseeks_calls_are_written_for_a_template_that_cannot_show_them(tmp_path):
    fields = "{{ m.content }}{% for c in m.tool_calls or [] %}{{ '' + c.function.arguments }}{% endfor %}"
    template = showing(DEEPSEEK_V3, fields) + f"{{# {DEEPSEEK_V3.tags} #}}"
    model = ChatModel(tmp_path / "model", template, sorted(DEEPSEEK_V3.tags))
    expected = f"u(U)a({DEEPSEEK_V3.write([('f', {'n': 1})])})t(F)"
    assert model.prompt([USER, calls("f"), result("f")]) == model.backend.encode(expected).ids


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_multimodal_checkpoint_may_keep_its_template_and_end_token_apart(tmp_path, file):
    folder = shutil.copytree(TINY, tmp_path / "model")
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    edit_json(folder / "config.json", text_config={"eos_token_id": 7})
    (folder / file).write_text('{"chat_template": "{{ messages[0].content }}!"}')
    opened = Tokenizer(open_container(pin(str(folder), None)))
    assert opened.encode_chat([USER], AnswerFormat(is_chat=True)) == opened.encode("U!")
    assert 7 in opened.end_tokens


RECURRENT = REFERENCE / "tiny" / "qwen3_5_text"
OPENED = len("<think>\n")


@pytest.fixture(scope="module")
def rewriting(tmp_path_factory):
    return ChatModel(tmp_path_factory.mktemp("rewriting") / "model", REWRITING_TEMPLATE, checkpoint=RECURRENT)


def test_the_question_of_a_tool_loop_is_a_lasting_boundary_and_its_calls_are_not(rewriting):
    tools, past = [{"name": "f"}], [USER, ANSWER]
    question = rewriting.prepare([*past, USER], tools=tools)
    stable = len(question.prompt) - OPENED
    assert question.boundaries == Boundaries(stable, lasting=(stable,))
    result = rewriting.prepare([*past, USER, CALL, RESULT], tools=tools)
    assert result.boundaries == Boundaries(len(result.prompt) - OPENED)


def test_a_resumed_chat_has_its_stable_part_and_other_prompts_all_but_their_last_token(rewriting):
    ids = rewriting.prompt([USER])
    resumed = encode_body(Body(ids, form=AnswerFormat(is_chat=True)))
    assert rewriting.reader.prepare(resumed, Options()).boundaries == Boundaries(len(ids) - OPENED)
    for prepared in (rewriting.prepare(ids), rewriting.prepare([USER, ANSWER], continues=True)):
        assert prepared.boundaries == Boundaries(len(prepared.prompt) - 1)


def test_a_template_that_refuses_the_made_up_chats_still_serves_real_ones(tmp_path):
    template = "{{ messages[-1].content if messages[-1].content == 'U' else raise_exception('no') }}, please"
    prepared = ChatModel(tmp_path / "model", template, checkpoint=RECURRENT).prepare([USER])
    assert prepared.boundaries == Boundaries(len("U, please") - 1)


def test_a_model_that_needs_no_snapshot_is_spared_the_made_up_chats(lossy):
    assert lossy.prepare([SYSTEM, USER]).boundaries == Boundaries()
