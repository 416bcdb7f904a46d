"""Ollama's routes, through its SDK."""

import json
import re

from tests.client.gateway.sdks.asking import (
    ANSWER,
    ANSWER_TOKENS,
    CITIES,
    CITY_SCHEMA,
    GREEDY,
    QUESTION,
    QUESTION_TOKENS,
    user,
)
from tests.models import SMOL as MODEL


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
