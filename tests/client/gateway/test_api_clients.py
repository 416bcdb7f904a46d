"""Black-box checks of the OpenAI, Anthropic and Ollama routes through real clients.

Token ids, token counts and greedy answers are those of
SmolLM2-135M-Instruct with unquantised weights.
"""

import json
import math
import re
from typing import Literal

import anthropic
import httpx
import ollama
import openai
import pydantic
import pytest

from tests.models import SMOL as MODEL

TIMEOUT = 120

# The OpenAI SDK marks /v1/completions as deprecated; evaluation tools rely on it.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CHAT = "/v1/chat/completions"
QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."
QUESTION_TOKENS = 37  # QUESTION inside the chat template
ANSWER_TOKENS = (7, 8)  # the end-of-turn token may be counted or not
DAYS = "Monday, Tuesday, Wednesday,"  # goes on " Thursday" "," " Friday" "," ...
CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
CITIES = [{"city": "Oslo"}, {"city": "Lima"}]
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY_SCHEMA}} for name in ("get_time", "get_weather")
]
FORCE_WEATHER = {"type": "function", "function": {"name": "get_weather"}}
# Recent Anthropic SDKs have no temperature argument; older ones still send the field.
GREEDY = {"temperature": 0}


class Stay(pydantic.BaseModel):
    nights: int = pydantic.Field(ge=3, le=5)


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    code: str = pydantic.Field(min_length=2, max_length=4)
    stay: Stay


class Verdict(pydantic.BaseModel):
    colour: Literal["teal", "mauve"]


@pytest.fixture(scope="module")
def http(base_url):
    with httpx.Client(base_url=base_url, timeout=TIMEOUT) as client:
        yield client


@pytest.fixture(scope="module")
def oai(base_url):
    with openai.OpenAI(base_url=f"{base_url}/v1", api_key="unused", max_retries=0, timeout=TIMEOUT) as client:
        yield client


@pytest.fixture(scope="module")
def ant(base_url):
    with anthropic.Anthropic(base_url=base_url, api_key="unused", max_retries=0, timeout=TIMEOUT) as client:
        yield client


@pytest.fixture(scope="module")
def oll(base_url):
    return ollama.Client(host=base_url, timeout=TIMEOUT)


def user(content):
    return {"role": "user", "content": content}


def chat_body(**fields):
    return {"model": MODEL, "messages": [user(QUESTION)], "temperature": 0, **fields}


def chat(oai, **fields):
    return oai.chat.completions.create(**chat_body(**fields))


def prompt_size(oai, messages, **fields):
    return chat(oai, messages=messages, max_tokens=1, **fields).usage.prompt_tokens


def complete_both_ways(oai, **fields):
    """Return (text, finish reason), having checked that streaming gives the same."""
    fields = {"model": MODEL, "temperature": 0, **fields}
    whole = oai.completions.create(**fields).choices[0]
    stream = oai.completions.create(stream=True, **fields)
    parts = [choice for chunk in stream for choice in chunk.choices]
    assert "".join(part.text for part in parts) == whole.text
    assert parts[-1].finish_reason == whole.finish_reason
    return whole.text, whole.finish_reason


def chat_chunks(http, **fields):
    """Return the chunks of a chat stream, having checked its framing."""
    reply = http.post(CHAT, json=chat_body(stream=True, **fields))
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"].startswith("text/event-stream")
    data = re.findall(r"^data: ?(.*?)\r?$", reply.text, flags=re.MULTILINE)
    assert data[-1] == "[DONE]"
    return [json.loads(item) for item in data[:-1]]


def input_total(usage):
    """Anthropic reports cached prompt tokens apart from input_tokens."""
    cached = usage.cache_read_input_tokens or 0
    return usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0)


# OpenAI: chat and completions


def test_models_lists_the_served_model(oai):
    (entry,) = [model for model in oai.models.list() if model.id == MODEL]
    assert entry.object == "model"
    assert isinstance(entry.created, int)
    assert entry.owned_by


def test_chat_uses_the_models_template_and_ends_at_end_of_turn(oai):
    reply = chat(oai, max_tokens=24)
    (choice,) = reply.choices
    assert (reply.object, reply.model) == ("chat.completion", MODEL)
    assert (choice.message.role, choice.message.content) == ("assistant", ANSWER)
    assert choice.finish_reason == "stop"
    assert reply.usage.prompt_tokens == QUESTION_TOKENS
    assert reply.usage.completion_tokens in ANSWER_TOKENS
    assert reply.usage.total_tokens == QUESTION_TOKENS + reply.usage.completion_tokens


def test_chat_stream_contract(http):
    """One id, role first, text in pieces, one finish reason last, no usage chunk."""
    chunks = chat_chunks(http, max_tokens=24)
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert {chunk["object"] for chunk in chunks} == {"chat.completion.chunk"}
    assert all(len(chunk["choices"]) == 1 for chunk in chunks)
    assert not any(chunk.get("usage") for chunk in chunks)
    choices = [chunk["choices"][0] for chunk in chunks]
    pieces = [c["delta"]["content"] for c in choices if c["delta"].get("content")]
    assert choices[0]["delta"]["role"] == "assistant"
    assert "".join(pieces) == ANSWER
    assert len(pieces) > 1
    assert choices[-1]["finish_reason"] == "stop"
    assert not any(choice.get("finish_reason") for choice in choices[:-1])


def test_include_usage_adds_exactly_one_final_chunk(http):
    *rest, last = chat_chunks(http, max_tokens=3, stream_options={"include_usage": True})
    assert all(chunk["choices"] and not chunk.get("usage") for chunk in rest)
    assert last["choices"] == []
    assert last["usage"]["prompt_tokens"] == QUESTION_TOKENS
    assert last["usage"]["completion_tokens"] == 3
    assert last["usage"]["total_tokens"] == QUESTION_TOKENS + 3


def test_both_spellings_of_the_token_limit(oai):
    """LangChain sends only max_completion_tokens."""
    for field in ("max_tokens", "max_completion_tokens"):
        reply = chat(oai, **{field: 3})
        assert reply.choices[0].message.content == "The capital of", field
        assert reply.choices[0].finish_reason == "length", field
        assert reply.usage.completion_tokens == 3, field


def test_null_means_absent(http):
    """Each field below is nullable in the OpenAI SDK's request type."""
    nullable = (
        "max_tokens",
        "max_completion_tokens",
        "frequency_penalty",
        "presence_penalty",
        "logit_bias",
        "logprobs",
        "top_logprobs",
        "metadata",
        "n",
        "seed",
        "stop",
        "store",
        "stream",
        "stream_options",
        "top_p",
    )
    for field in nullable:
        limit = "max_completion_tokens" if field == "max_tokens" else "max_tokens"
        reply = http.post(CHAT, json=chat_body(**{limit: 2, field: None}))
        assert reply.status_code == 200, (field, reply.text)
        text = reply.json()["choices"][0]["message"]["content"]
        assert text == "The capital", field


def test_every_text_part_reaches_the_prompt_in_every_role(oai):
    """Parts may be joined with nothing or with a short separator."""
    roles = ("system", "user", "assistant", "user")
    halves = ("Paris is a large city.", "It stands on the river Seine.")
    parts = [{"type": "text", "text": half} for half in halves]
    plain = prompt_size(oai, [{"role": r, "content": "".join(halves)} for r in roles])
    split = prompt_size(oai, [{"role": r, "content": parts} for r in roles])
    assert plain > 12 * len(roles)
    assert plain <= split <= plain + 2 * len(roles)


def test_developer_role_is_a_system_role(oai):
    """Alone it replaces the default system text; beside system both are kept."""
    rule = "Answer in one short sentence and never use a list."
    system = {"role": "system", "content": rule}
    developer = {"role": "developer", "content": rule}
    alone = prompt_size(oai, [system, user(QUESTION)])
    assert prompt_size(oai, [developer, user(QUESTION)]) == alone
    assert prompt_size(oai, [system, developer, user(QUESTION)]) >= alone + 10


def test_stop_string_across_tokens_is_held_back_then_flushed(oai):
    """No part of a matched stop is sent; an unfinished match is not lost."""
    fields = {"prompt": DAYS, "stop": [", Friday, Sat"]}
    assert complete_both_ways(oai, max_tokens=8, **fields) == (" Thursday", "stop")
    cut_short = complete_both_ways(oai, max_tokens=3, **fields)
    assert cut_short == (" Thursday, Friday", "length")


def test_characters_split_over_tokens_arrive_whole(oai):
    """Each of these characters takes two to four tokens."""
    text, _ = complete_both_ways(oai, prompt="🦙 🦙 🦙 🦙 🦙", max_tokens=6)
    assert text == " 🦙 🦙"
    word = "你好🦙𠮷"
    schema = {**CITY_SCHEMA, "properties": {"city": {"type": "string", "enum": [word]}}}
    shape = {"type": "json_schema", "json_schema": {"name": "word", "schema": schema}}
    stream = chat(oai, max_tokens=64, response_format=shape, stream=True)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert json.loads(text) == {"city": word}


def test_seed_repeats_a_sample_and_other_seeds_change_it(oai):
    def sample(seed):
        story = [user("Invent a name for a dragon.")]
        reply = chat(oai, messages=story, temperature=1.5, seed=seed, max_tokens=8)
        return reply.choices[0].message.content

    samples = [sample(seed) for seed in (11, 12, 13, 14)]
    assert len(set(samples)) > 1
    assert sample(12) == samples[1]


def test_chat_logprobs_describe_the_text(oai):
    choice = chat(oai, max_tokens=4, logprobs=True, top_logprobs=3).choices[0]
    entries = choice.logprobs.content
    assert [entry.token for entry in entries] == ["The", " capital", " of", " France"]
    for entry in entries:
        top = [other.logprob for other in entry.top_logprobs]
        assert bytes(entry.bytes).decode() == entry.token
        assert len(top) == 3
        assert top == sorted(top, reverse=True)
        assert entry.logprob == pytest.approx(top[0])
        assert 0.5 < sum(map(math.exp, top)) <= 1.001
    assert entries[0].logprob < -0.01, "must come from before greedy selection"


def test_prompt_batch_as_text_or_token_ids(oai):
    """A list of prompts gives one indexed choice each, however it is spelled."""
    texts = [DAYS, "The quick brown fox jumps over the lazy"]
    ids = [
        [32210, 28, 14801, 28, 15083, 28],
        [504, 2365, 6354, 16438, 27003, 690, 260, 23790],
    ]
    for prompt in (texts, ids):
        reply = oai.completions.create(model=MODEL, prompt=prompt, max_tokens=1, temperature=0)
        assert {c.index: c.text for c in reply.choices} == {0: " Thursday", 1: " dog"}


def test_echo_scores_token_id_prompts(http):
    """The loglikelihood request of lm-eval, read the way lm-eval reads it."""
    context = [504, 3575, 282, 4649, 314]  # "The capital of France is"
    prompts = [[*context, 7042], [*context, 21285]]  # " Paris", " banana"
    body = {"model": MODEL, "prompt": prompts, "temperature": 0, "seed": 1234}
    reply = http.post("/v1/completions", json={**body, "max_tokens": 1, "logprobs": 1, "echo": True})
    assert reply.status_code == 200, reply.text
    paris, banana = sorted(reply.json()["choices"], key=lambda c: c["index"])
    assert paris["text"] == "The capital of France is Paris."
    for choice in (paris, banana):
        scores = choice["logprobs"]
        assert "".join(scores["tokens"]) == choice["text"]
        assert len(scores["token_logprobs"]) == len(scores["top_logprobs"]) == 7
        assert scores["token_logprobs"][0] is None
    good, bad = (c["logprobs"]["token_logprobs"][5] for c in (paris, banana))
    assert bad + 5 < good < 0
    # lm-eval decides "greedy" by exact equality of these two floats.
    assert good == max(paris["logprobs"]["top_logprobs"][5].values())
    assert bad < max(banana["logprobs"]["top_logprobs"][5].values())


def test_json_schema_is_enforced(oai):
    """The SDK sends $defs, $ref, titles, an enum and bounds with strict set."""
    reply = oai.chat.completions.parse(**chat_body(max_tokens=96, response_format=Trip))
    assert reply.choices[0].finish_reason == "stop"
    assert set(json.loads(reply.choices[0].message.content)) == {"city", "code", "stay"}
    assert isinstance(reply.choices[0].message.parsed, Trip)


def test_named_tool_is_called_streamed_or_not(oai):
    """This holds even when the model's own template knows nothing of tools."""
    body = chat_body(
        messages=[user("Use the tool to get the weather in Oslo.")],
        max_tokens=64,
        tools=TOOLS,
        tool_choice=FORCE_WEATHER,
        parallel_tool_calls=False,
    )
    whole = oai.chat.completions.create(**body).choices[0]
    assert whole.message.tool_calls, whole.message.content
    with oai.chat.completions.stream(**body) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert call.id
        assert (call.type, call.function.name) == ("function", "get_weather")
        assert json.loads(call.function.arguments) in CITIES
        assert choice.finish_reason in ("tool_calls", "stop")


def test_tool_call_cut_off_by_the_limit_reports_length(oai):
    reply = chat(oai, max_tokens=3, tools=TOOLS, tool_choice=FORCE_WEATHER)
    assert reply.choices[0].finish_reason == "length"
    assert reply.usage.completion_tokens == 3


def tool_history(result, arguments='{"city": "Oslo"}', **assistant):
    function = {"name": "get_weather", "arguments": arguments}
    call = {"id": "call_1", "type": "function", "function": function}
    return [
        user("What is the weather in Oslo?"),
        {"role": "assistant", "tool_calls": [call], **assistant},
        {"role": "tool", "tool_call_id": "call_1", "content": result},
    ]


def test_tool_result_reaches_the_prompt(oai):
    """The calling turn's content may be absent, null or empty to the same effect."""
    sizes = {
        prompt_size(oai, tool_history("cold", **content), tools=TOOLS)
        for content in ({}, {"content": None}, {"content": ""})
    }
    assert len(sizes) == 1
    longer = prompt_size(oai, tool_history("cold" + " and wet" * 5), tools=TOOLS)
    assert longer == sizes.pop() + 10


def test_odd_tool_arguments_in_history_are_no_server_error(http):
    for arguments in ("", "null", '{"city": "Os'):
        messages = tool_history("cold", arguments)
        reply = http.post(CHAT, json=chat_body(messages=messages, tools=TOOLS, max_tokens=1))
        assert reply.status_code in (200, 400), (arguments, reply.text)
        if reply.status_code == 200:
            assert reply.json()["usage"]["completion_tokens"] == 1
        else:
            assert reply.json()["error"]["message"]


# Errors


def test_unknown_model_is_404(oai):
    with pytest.raises(openai.NotFoundError) as caught:
        chat(oai, model="no-such-model", max_tokens=1)
    assert "no-such-model" in caught.value.body["message"]
    assert caught.value.body["type"]


def test_context_overflow_is_400_and_the_next_request_works(oai):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(oai, messages=[user("word " * 10_000)], max_tokens=1)
    assert "context" in caught.value.body["message"].lower()
    assert chat(oai, max_tokens=2).choices[0].message.content == "The capital"


def test_malformed_request_is_400_with_an_error_object(http):
    """SDKs retry a 5xx, and look for the reason in error.message."""
    wrong_type = json.dumps(chat_body(messages="hello", max_tokens=1))
    for body in (json.dumps({"model": MODEL}), wrong_type, '{"model":'):
        reply = http.post(CHAT, content=body, headers={"content-type": "application/json"})
        assert reply.status_code == 400, (body, reply.text)
        assert reply.json()["error"]["message"]


# OpenAI: responses


def test_responses_streamed_or_not(oai):
    """The SDK's responses.stream() needs output, output_index and content_index."""
    body = {"model": MODEL, "input": QUESTION, "max_output_tokens": 24, **GREEDY}
    whole = oai.responses.create(store=False, **body)
    assert (whole.status, whole.output_text) == ("completed", ANSWER)
    assert whole.usage.input_tokens == QUESTION_TOKENS
    with oai.responses.stream(**body) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == ANSWER
    deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
    assert "".join(deltas) == ANSWER
    assert events[0].type == "response.created"
    assert events[-1].type == "response.completed"
    numbers = [event.sequence_number for event in events]
    assert numbers == sorted(set(numbers))


def test_responses_text_format_is_enforced(oai):
    reply = oai.responses.parse(model=MODEL, input=QUESTION, max_output_tokens=32, text_format=Verdict, **GREEDY)
    assert reply.output_parsed.colour in ("teal", "mauve")


# Anthropic


def test_anthropic_message_stream_and_count_agree(ant):
    prompt = {"model": MODEL, "messages": [user(QUESTION)]}
    whole = ant.messages.create(max_tokens=24, extra_body=GREEDY, **prompt)
    with ant.messages.stream(max_tokens=24, extra_body=GREEDY, **prompt) as stream:
        assert "".join(stream.text_stream) == ANSWER
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        assert [(b.type, b.text) for b in message.content] == [("text", ANSWER)]
        assert (message.role, message.stop_reason) == ("assistant", "end_turn")
        assert input_total(message.usage) == QUESTION_TOKENS
        assert message.usage.output_tokens in ANSWER_TOKENS
    assert ant.messages.count_tokens(**prompt).input_tokens == QUESTION_TOKENS


def test_anthropic_stop_reasons(ant):
    body = {"model": MODEL, "messages": [user(QUESTION)], "extra_body": GREEDY}
    cut = ant.messages.create(max_tokens=2, **body)
    assert (cut.content[0].text, cut.stop_reason) == ("The capital", "max_tokens")
    stopped = ant.messages.create(max_tokens=24, stop_sequences=[" of Fr"], **body)
    assert (stopped.content[0].text, stopped.stop_sequence) == ("The capital", " of Fr")
    assert stopped.stop_reason == "stop_sequence"


def test_anthropic_forced_tool_and_round_trip(ant):
    body = {
        "model": MODEL,
        "tools": [{"name": "get_weather", "input_schema": CITY_SCHEMA}],
        "extra_body": GREEDY,
    }
    ask = user("Use the tool to get the weather in Oslo.")
    force = {"type": "tool", "name": "get_weather", "disable_parallel_tool_use": True}
    first = ant.messages.create(messages=[ask], max_tokens=64, tool_choice=force, **body)
    assert first.stop_reason == "tool_use", first.content
    (call,) = [block for block in first.content if block.type == "tool_use"]
    assert call.name == "get_weather"
    assert call.input in CITIES

    def size(result):
        block = {"type": "tool_result", "tool_use_id": call.id, "content": result}
        turns = [ask, {"role": "assistant", "content": first.content}, user([block])]
        reply = ant.messages.create(messages=turns, max_tokens=1, **body)
        return input_total(reply.usage)

    assert size("cold" + " and wet" * 5) == size("cold") + 10


# Ollama


def test_ollama_tags_show_and_version(oll, http):
    (entry,) = [m for m in oll.list().models if m.model in (MODEL, f"{MODEL}:latest")]
    assert entry.size > 0
    assert entry.digest
    assert entry.modified_at.year >= 2024
    shown = oll.show(entry.model)
    assert shown.details.family == shown.modelinfo["general.architecture"] == "llama"
    assert 0 < shown.modelinfo["llama.context_length"] <= 8192
    assert "completion" in shown.capabilities
    assert re.match(r"\d+\.\d+\.\d+", http.get("/api/version").json()["version"])


def test_ollama_chat_streamed_or_not(oll):
    """The SDK always sends an empty tools list; durations are whole nanoseconds."""
    options = {"temperature": 0, "num_predict": 24}
    body = {"messages": [user(QUESTION)], "options": options, "keep_alive": "5m"}
    whole = oll.chat(MODEL, think=False, **body)
    parts = list(oll.chat(MODEL, stream=True, **body))
    assert whole.message.content == ANSWER
    assert "".join(part.message.content for part in parts) == ANSWER
    assert not any(part.done for part in parts[:-1])
    for last in (whole, parts[-1]):
        assert (last.done, last.done_reason) == (True, "stop")
        assert last.prompt_eval_count == QUESTION_TOKENS
        assert last.eval_count in ANSWER_TOKENS
        assert 100_000 < last.eval_duration <= last.total_duration


def test_ollama_generate_limit_and_format(oll):
    """Without raw, the prompt goes through the chat template."""
    cut = oll.generate(MODEL, QUESTION, options={"num_predict": 3, **GREEDY})
    assert (cut.response, cut.done_reason) == ("The capital of", "length")
    assert (cut.prompt_eval_count, cut.eval_count) == (QUESTION_TOKENS, 3)
    shaped = oll.generate(MODEL, QUESTION, format=CITY_SCHEMA, options={"num_predict": 32, **GREEDY})
    assert json.loads(shaped.response) in CITIES
