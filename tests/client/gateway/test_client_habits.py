"""What real clients send beside the documented fields, and what they look for in a reply."""

import asyncio
import json
import shutil
import string
from types import SimpleNamespace
from unittest.mock import AsyncMock

import anthropic
import httpx
import openai
import pytest

from shardctl import Client, LocalCluster
from shardctl.client.gateway import ignored_fields
from shardctl.client.gateway.dialects import anthropic as anthropic_dialect
from shardctl.client.gateway.dialects import ollama, ollama_models, openai_chat, openai_responses
from shardctl.client.gateway.ignored_fields import IGNORED_FIELDS_HEADER, IgnoredFields
from shardctl.client.gateway.tool_results import PICTURE_NOTE
from shardctl.shared.models.aliases import ALIASES
from shardctl.shared.protocol.status import ModelStatus
from tests.client.gateway.test_dialects import BODIES, CHAT, CITY, COMPLETE, HI, MESSAGES, RESPONSES
from tests.exhaustive import exhaustive
from tests.models import TINY
from tests.processes import READY_SECONDS


def ask(http, path, **changes):
    reply = http.post(path, json=BODIES[path] | {"stream": False} | changes)
    assert reply.status_code == 200, reply.text
    return reply


def prompt_size(http, path, **changes):
    reply = ask(http, path, **changes).json()
    usage = reply.get("usage", reply)
    names = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "prompt_eval_count")
    return sum(usage.get(name, 0) for name in names)


@pytest.mark.parametrize("path", BODIES)
def test_unknown_fields_are_ignored_and_named(tiny, path):
    assert IGNORED_FIELDS_HEADER not in ask(tiny, path).headers
    for stream in (False, True):
        reply = ask(tiny, path, stream=stream, verbosity="low", absent=None, **{"é\r\nx": {"a": 1}})
        assert reply.headers[IGNORED_FIELDS_HEADER] == "verbosity, ???x"


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (CHAT, "reasoning", {"enabled": False}),
        (CHAT, "keep_alive", "5m"),
        (RESPONSES, "prompt_cache_options", {"ttl": "30m"}),
        (RESPONSES, "client_metadata", {"session_id": "1"}),
        (MESSAGES, "diagnostics", {"previous_message_id": "msg_1"}),
        (MESSAGES, "context_management", {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
        ("/api/chat", "shift", True),
        ("/api/chat", "options", {"num_predict": 1, "think": False, "tfs_z": 1.0, "mirostat": None}),
    ],
)
def test_a_harmless_field_of_a_real_client_changes_no_prompt(tiny, path, field, value):
    assert prompt_size(tiny, path, **{field: value}) == prompt_size(tiny, path)


def test_nested_fields_are_named_by_their_path(tiny):
    reply = ask(tiny, RESPONSES, reasoning={"effort": "none", "summary": "auto"})
    assert reply.headers[IGNORED_FIELDS_HEADER] == "reasoning.summary"
    options = {"num_predict": 1, "keep_alive": "1m", "mirostat": 2, "repeat_penalty": 1.1, "repeat_last_n": 64}
    reply = ask(tiny, "/api/chat", options=options)
    assert reply.headers[IGNORED_FIELDS_HEADER] == "options.keep_alive, options.mirostat"


def test_the_log_and_the_header_are_bounded(monkeypatch):
    logged = []
    monkeypatch.setattr(ignored_fields.log, "warning", lambda _, name: logged.append(name))
    reporter = IgnoredFields()
    for number in range(1000):
        reporter.report(["shift", f"field{number}"])
    assert (logged.count("shift"), len(logged)) == (1, ignored_fields.MAX_NAMES_LOGGED)
    header = reporter.report(["x" * 1000] * 1000)[IGNORED_FIELDS_HEADER]
    assert header.split(", ") == ["x" * 64] * 16 + ["..."]


def test_other_spellings(tiny):
    def text(**fields):
        return ask(tiny, COMPLETE, temperature=0, ignore_eos=True, **fields).json()["choices"][0]["text"]

    penalised = text(max_tokens=20, repetition_penalty=0.1)
    assert text(max_tokens=None, n_predict=20, repeat_penalty=0.1) == penalised != text(max_tokens=20)
    context = tiny.get("/v1/models/default").json()["max_model_len"]
    unlimited = ask(tiny, COMPLETE, prompt=[5] * (context - 20), max_tokens=-1, ignore_eos=True)
    assert unlimited.json()["usage"]["completion_tokens"] == 20


def test_ollamas_values_for_greedy_and_off(tiny):
    def text(**options):
        return ask(tiny, "/api/generate", options={"num_predict": 12} | options).json()["response"]

    assert text(top_p=0, top_k=-1, repeat_penalty=0.1, repeat_last_n=0) == text(temperature=0)


def test_ollamas_penalties_have_a_window(tiny, client):
    prompt = string.ascii_letters + string.digits + string.punctuation

    def text(**options):
        options |= {"num_predict": 12, "temperature": 0, "repeat_penalty": 0.05}
        return ask(tiny, "/api/generate", prompt=prompt, raw=True, options=options).json()["response"]

    def expected(window):
        keywords = {"max_tokens": 12, "temperature": 0, "repetition_penalty": 0.05}
        return client.generate(prompt, penalty_window=window, **keywords).text

    answers = [text(repeat_last_n=2), text(), text(repeat_last_n=-1)]
    assert answers == [expected(2), expected(64), expected(None)]
    assert len(set(answers)) == 3


def test_functions_are_answered_in_their_own_form(base_url):
    client = openai.OpenAI(base_url=f"{base_url}/v1", api_key="unused")
    body = {"model": "default", "functions": [{"name": "go", "parameters": CITY}], "function_call": {"name": "go"}}
    (choice,) = client.chat.completions.create(messages=HI, **body).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, json.loads(call.arguments)) == ("function_call", "go", {"city": "Oslo"})
    deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(messages=HI, stream=True, **body)]
    assert "".join(delta.function_call.arguments for delta in deltas if delta.function_call) == call.arguments


def test_a_past_function_call_reaches_the_prompt(tiny):
    call = {"name": "go", "arguments": "{}"}
    older = prompt_size(tiny, CHAT, messages=[*HI, {"role": "assistant", "function_call": call}])
    assert older == prompt_size(tiny, CHAT, messages=[*HI, {"role": "assistant", "tool_calls": [{"function": call}]}])


def test_the_billing_line_is_left_out(tiny):
    line = "x-anthropic-billing-header: cch=1f2e3;"
    blocks = [{"type": "text", "text": text} for text in (line, "Be brief.")]
    for system in (blocks, f"{line}\nBe brief."):
        assert prompt_size(tiny, MESSAGES, system=system) == prompt_size(tiny, MESSAGES, system="Be brief.")


def test_anthropics_words_for_a_long_prompt(tiny):
    reply = tiny.post(MESSAGES, json=BODIES[MESSAGES] | {"system": "word " * 5000})
    assert (reply.status_code, reply.json()["error"]["message"][:18]) == (400, "prompt is too long")


@pytest.mark.parametrize(
    ("path", "field", "picture", "result"),
    [
        (CHAT, "messages", "image_url", lambda parts: {"role": "tool", "content": parts}),
        (RESPONSES, "input", "input_image", lambda parts: {"type": "function_call_output", "output": parts}),
        (MESSAGES, "messages", "image", lambda parts: HI[0] | {"content": [{"type": "tool_result", "content": parts}]}),
    ],
)
def test_a_picture_in_a_tool_result_becomes_a_note(tiny, path, field, picture, result):
    with_note = prompt_size(tiny, path, **{field: [result(PICTURE_NOTE)]})
    assert prompt_size(tiny, path, **{field: [result([{"type": picture}])]}) == with_note


def test_a_picture_in_an_ollama_tool_result_becomes_a_note(tiny):
    with_note = prompt_size(tiny, "/api/chat", messages=[{"role": "tool", "content": f"a\n{PICTURE_NOTE}"}])
    assert prompt_size(tiny, "/api/chat", messages=[{"role": "tool", "content": "a", "images": ["AAAA"]}]) == with_note


def test_ollamas_version_is_one_that_editors_accept(tiny):
    assert tuple(map(int, tiny.get("/api/version").json()["version"].split("."))) >= (0, 6, 4)


@exhaustive
def test_generate_continues_the_prompt_of_a_model_without_a_template(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model", ignore=shutil.ignore_patterns("chat_template.*"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings.pop("chat_template", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with LocalCluster(folder, 1, http=True) as cluster, Client(cluster.address) as client:
        client.wait_ready(READY_SECONDS)
        expected = client.generate("Hi", temperature=0, max_tokens=8)
        with httpx.Client(base_url=cluster.url, timeout=60, trust_env=False) as http:
            reply = ask(http, "/api/generate", options={"temperature": 0, "num_predict": 8}).json()
    assert (reply["response"], reply["prompt_eval_count"]) == (expected.text, len(expected.prompt_ids))


@pytest.mark.parametrize(("effort", "level"), [("low", "low"), ("max", "high"), ("none", None)])
def test_every_api_gives_its_reasoning_effort_to_the_template(effort, level):
    routes = [
        (openai_chat.complete, CHAT, {"reasoning_effort": effort}),
        (openai_responses.respond, RESPONSES, {"reasoning": {"effort": effort}}),
        (anthropic_dialect.messages, MESSAGES, {"output_config": {"effort": effort}}),
        (ollama.chat, "/api/chat", {"think": effort, "truncate": False}),
    ]
    for respond, path, fields in routes:
        complete = AsyncMock(side_effect=InterruptedError)  # the translated request is all that is wanted
        context = SimpleNamespace(complete=complete, ignored_fields=[], client=AsyncMock())
        with pytest.raises(InterruptedError):
            asyncio.run(respond(BODIES[path] | fields, context))
        assert complete.call_args.args[1].keywords["chat_template_kwargs"].get("reasoning_effort") == level


def test_tags_lists_what_can_be_asked_for():
    alias, id = next(iter(ALIASES.items()))
    models = [ModelStatus(id, "ready", None, ()), ModelStatus("broken", "failed", None, ())]
    client = SimpleNamespace(recent_status=AsyncMock(return_value=SimpleNamespace(models=models)))
    listed = asyncio.run(ollama_models.tags({}, SimpleNamespace(client=client)))
    assert [entry["name"] for entry in listed["models"]] == [id, alias]


def test_replies_validate_against_the_sdks_types(tiny):
    assert openai.types.responses.Response.model_validate(ask(tiny, RESPONSES).json()).usage.output_tokens == 2
    assert openai.types.chat.ChatCompletion.model_validate(ask(tiny, CHAT).json()).usage.completion_tokens == 2
    assert openai.types.Completion.model_validate(ask(tiny, COMPLETE).json()).usage.completion_tokens == 2
    assert anthropic.types.Message.model_validate(ask(tiny, MESSAGES).json()).usage.output_tokens == 2
    (entry,) = tiny.get("/v1/models").json()["data"]
    assert anthropic.types.ModelInfo.model_validate(entry).id == openai.types.Model.model_validate(entry).id
