"""/v1/messages, through Anthropic's SDK."""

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


def input_total(usage):
    """Anthropic reports cached prompt tokens apart from input_tokens."""
    cached = usage.cache_read_input_tokens or 0
    return usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0)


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
