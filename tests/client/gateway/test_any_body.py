"""Whatever JSON a route is sent, it gives a whole answer or refuses it, and never fails."""

import random

import pytest

from tests.client.gateway.test_dialects import BODIES, CHAT, CITY, COMPLETE, HI, MESSAGES, RESPONSES, message_of
from tests.mutation import mutated

TEXT = {"type": "text", "text": "a"}
FUNCTION = {"name": "f", "description": "a", "parameters": CITY, "strict": True}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"city": "Oslo"}'}}
SAMPLING = {"model": "default", "temperature": 1, "top_p": 0.5, "seed": 1}
PENALTIES = {"top_k": 2, "min_p": 0.1, "presence_penalty": 1, "frequency_penalty": 1, "repeat_penalty": 2}
OPENAI = [
    SAMPLING,
    PENALTIES,
    {"n": 2, "stop": ["a"], "logit_bias": {"5": 1}, "ignore_eos": True, "cache_prompt": False, "best_of": 1},
    {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}},
]
OLLAMA = [
    {"options": {"num_predict": 2, "repeat_last_n": 4, "stop": ["a"], "typical_p": 1} | SAMPLING | PENALTIES},
    {"model": "default", "think": "low", "logprobs": True, "top_logprobs": 2},
    {"format": CITY},
]
# Sound additions to each route's smallest body, which between them use each kind of field.
FEATURES = {
    CHAT: [
        *OPENAI,
        {"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 2, "truncate": True},
        {"reasoning_effort": "low", "chat_template_kwargs": {"a": 1}},
        {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": {"function": {"name": "f"}}},
        {"functions": [FUNCTION], "function_call": {"name": "f"}},
        {"messages": [{"role": "developer", "content": [TEXT]}, {"role": "assistant", "reasoning_content": "a"}, *HI]},
        {"messages": [*HI, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "1"}]},
        {"messages": [*HI, {"role": "assistant", "function_call": CALL["function"]}, {"role": "function"}]},
    ],
    COMPLETE: [*OPENAI, {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 2}, {"prompt": ["a", "b"], "suffix": ""}],
    RESPONSES: [
        SAMPLING | {"instructions": "a", "truncation": "auto", "metadata": {"a": "b"}, "reasoning": {"effort": "low"}},
        {"top_logprobs": 2, "include": ["message.output_text.logprobs"], "previous_response_id": "", "store": True},
        {"text": {"format": {"type": "json_schema", "schema": CITY}, "verbosity": "low"}},
        {"tools": [{"type": "function"} | FUNCTION, {"type": "web_search"}], "tool_choice": {"name": "f"}},
        {
            "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f", "format": {}}]}],
            "tool_choice": {"type": "custom", "name": "f", "namespace": "n"},
        },
        {"input": [{"type": "message", "role": "user", "content": [TEXT]}, {"type": "reasoning", "content": [TEXT]}]},
        {"input": [*HI, {"type": "function_call", "call_id": "1"} | CALL["function"]]},
        {"input": [*HI, {"type": "custom_tool_call", "name": "f", "namespace": "n", "input": "a"}]},
        {"input": [*HI, {"type": "function_call_output", "call_id": "1", "output": [TEXT]}]},
    ],
    MESSAGES: [
        SAMPLING | {"top_k": 2, "stop_sequences": ["a"], "thinking": {"type": "enabled"}, "system": [TEXT]},
        {"tools": [{"name": "f", "input_schema": CITY}], "tool_choice": {"type": "tool", "name": "f"}},
        {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
        {"messages": [*HI, {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, TEXT]}]},
        {
            "messages": [
                {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}]},
            ]
        },
    ],
    "/api/chat": [
        *OLLAMA,
        {"tools": [{"type": "function", "function": FUNCTION}], "truncate": True},
        {"messages": [*HI, {"role": "assistant", "thinking": "a", "tool_calls": [CALL]}]},
        {"messages": [*HI, {"role": "tool", "content": "a", "images": ["AAAA"]}]},
    ],
    "/api/generate": [*OLLAMA, {"system": "a", "raw": False, "suffix": ""}],
}
# How a stream that has not failed ends.
ENDINGS = (
    "[DONE]",
    '"type":"message_stop"',
    '"type":"response.completed"',
    '"type":"response.incomplete"',
    '"done":true',
)


def status_of_a_mutated_body(http, path, seed):
    """Having checked that the reply is a whole answer, or a refusal in the route's own shape."""
    rng = random.Random(seed)
    body = BODIES[path] | {"stream": rng.random() < 0.5} | rng.choice(FEATURES[path])
    content = mutated(body, seed)
    reply = http.post(path, content=content)
    context = f"seed {seed} sent {content:.600} and got {reply.text[-300:]}"
    assert reply.status_code in (200, 400, 404), context
    if reply.status_code != 200:
        assert message_of(reply, path), context
    elif reply.headers["content-type"] != "application/json":
        last_line = reply.text.rstrip().rpartition("\n")[2]
        assert any(ending in last_line for ending in ENDINGS), context
    return reply.status_code


@pytest.mark.parametrize("path", FEATURES)
def test_a_mutated_body_is_answered_or_refused(tiny, path):
    assert {200, 400} <= {status_of_a_mutated_body(tiny, path, seed) for seed in range(80)}
