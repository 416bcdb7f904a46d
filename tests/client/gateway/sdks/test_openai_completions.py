"""/v1/completions, through OpenAI's SDK."""

import json

import pytest

from tests.client.gateway.sdks.asking import (
    CITY_SCHEMA,
    chat,
)
from tests.models import SMOL as MODEL

# The OpenAI SDK marks /v1/completions as deprecated; evaluation tools rely on it.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

DAYS = "Monday, Tuesday, Wednesday,"  # goes on " Thursday" "," " Friday" "," ...


def complete_both_ways(oai, **fields):
    """Return (text, finish reason), having checked that streaming gives the same."""
    fields = {"model": MODEL, "temperature": 0, **fields}
    whole = oai.completions.create(**fields).choices[0]
    stream = oai.completions.create(stream=True, **fields)
    parts = [choice for chunk in stream for choice in chunk.choices]
    assert "".join(part.text for part in parts) == whole.text
    assert parts[-1].finish_reason == whole.finish_reason
    return whole.text, whole.finish_reason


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
