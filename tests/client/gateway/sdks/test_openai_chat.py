"""/v1/chat/completions and its errors, through OpenAI's SDK."""

import json
import math
import re

import openai
import pytest

from tests.client.gateway.sdks.asking import (
    ANSWER,
    ANSWER_TOKENS,
    CHAT,
    QUESTION,
    QUESTION_TOKENS,
    chat,
    chat_body,
    prompt_size,
    user,
)
from tests.models import SMOL as MODEL


def chat_chunks(http, **fields):
    """Return the chunks of a chat stream, having checked its framing."""
    reply = http.post(CHAT, json=chat_body(stream=True, **fields))
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"].startswith("text/event-stream")
    data = re.findall(r"^data: ?(.*?)\r?$", reply.text, flags=re.MULTILINE)
    assert data[-1] == "[DONE]"
    return [json.loads(item) for item in data[:-1]]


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
