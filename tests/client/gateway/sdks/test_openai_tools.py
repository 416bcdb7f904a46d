"""Schemas and tool calls in a chat, through OpenAI's SDK."""

import json
from typing import Literal

import pydantic

from tests.client.gateway.sdks.asking import (
    CHAT,
    CITIES,
    CITY_SCHEMA,
    chat,
    chat_body,
    prompt_size,
    user,
)

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY_SCHEMA}} for name in ("get_time", "get_weather")
]
FORCE_WEATHER = {"type": "function", "function": {"name": "get_weather"}}


class Stay(pydantic.BaseModel):
    nights: int = pydantic.Field(ge=3, le=5)


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    code: str = pydantic.Field(min_length=2, max_length=4)
    stay: Stay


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
