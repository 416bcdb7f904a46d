"""Conversations that outgrow a request: stored responses, truncation, and the Responses API's kinds of tool."""

import json

import pytest
from openai.types.responses import Response

from shardctl.client.gateway import response_store
from shardctl.client.gateway.dialects.responses_tools import Toolset, past_call
from shardctl.client.gateway.dispatch import DROPPED_MESSAGES_HEADER
from shardctl.client.gateway.ignored_fields import IGNORED_FIELDS_HEADER
from shardctl.client.gateway.response_store import ResponseStore
from shardctl.client.replies import ToolCall
from shardctl.shared.errors import InvalidRequestError
from tests.client.gateway.test_client_habits import ask, prompt_size
from tests.client.gateway.test_dialects import BODIES, CHAT, CITY, HI, RESPONSES
from tests.client.gateway.waiting import connect
from tests.models import TINY
from tests.processes import READY_SECONDS, wait_until

PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
MAPS = {"type": "namespace", "name": "maps", "tools": [{"type": "function", "name": "go", "parameters": CITY}]}
SYSTEM = {"role": "system", "content": "Be brief."}
TURN = [{"role": "user", "content": "And then?"}, {"role": "assistant", "content": "More."}]


def test_a_built_in_tool_is_passed_over_unless_it_is_required(tiny):
    tools = [{"type": "web_search"}]
    assert ask(tiny, RESPONSES, tools=tools).headers[IGNORED_FIELDS_HEADER] == "tools.web_search"
    assert prompt_size(tiny, RESPONSES, tools=tools) == prompt_size(tiny, RESPONSES)
    assert tiny.post(RESPONSES, json=BODIES[RESPONSES] | {"tools": tools, "tool_choice": tools[0]}).status_code == 400


def test_calls_go_out_and_come_back_as_their_tools_were_declared():
    tools = Toolset([PATCH, MAPS])
    assert [function["name"] for function in tools.functions] == ["patch", "maps.go"]
    assert tools.functions[0]["description"].endswith("a+")
    custom = tools.call_item(ToolCall(id="1", name="patch", arguments='{"input": "a\\nb"}'))
    assert custom == {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": "a\nb"}
    assert past_call(custom)["function"] == {"name": "patch", "arguments": {"input": "a\nb"}}
    member = tools.call_item(ToolCall(id="2", name="maps.go", arguments="{}"))
    assert member == {"type": "function_call", "call_id": "2", "name": "go", "namespace": "maps", "arguments": "{}"}
    assert past_call(member)["function"] == {"name": "maps.go", "arguments": "{}"}


def test_a_custom_call_streams_and_is_continued(smol):
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "say"}]}]
    choice = {"type": "custom", "name": "say", "namespace": "files"}
    reply = ask(smol, RESPONSES, tools=tools, tool_choice=choice, max_output_tokens=40, temperature=0, stream=True)
    events = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: ")]
    response = Response.model_validate(events[-1]["response"])
    (call,) = response.output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "files", "say")
    deltas = [(event["type"], event["delta"]) for event in events if "delta" in event]
    assert deltas == [("response.custom_tool_call_input.delta", call.input)]
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
    continued = prompt_size(smol, RESPONSES, previous_response_id=response.id, input=[result])
    assert continued == prompt_size(smol, RESPONSES, input=[*HI, call.to_dict(), result])


def test_a_stored_response_is_continued_without_its_instructions(tiny):
    first = ask(tiny, RESPONSES, instructions="Be brief.").json()
    continued = prompt_size(tiny, RESPONSES, previous_response_id=first["id"])
    assert continued == prompt_size(tiny, RESPONSES, input=[*HI, *first["output"], *HI])
    unstored = ask(tiny, RESPONSES, store=False).json()["id"]
    reply = tiny.post(RESPONSES, json=BODIES[RESPONSES] | {"previous_response_id": unstored})
    assert (reply.status_code, "is not stored" in reply.text) == (400, True)


def test_a_stored_response_is_private_to_its_key(processes):
    processes.broker("--model", TINY, "--http", "--require-key")
    keys = processes.keys()
    processes.worker("a", "--key", keys["cluster"])
    owner, other = ({"x-api-key": keys[role]} for role in ("client", "cluster"))
    with connect(processes.url) as http:

        def respond(headers, **changes):
            return http.post(RESPONSES, json=BODIES[RESPONSES] | changes, headers=headers)

        wait_until(lambda: http.get("/ready", headers=owner).is_success, READY_SECONDS)
        owners, others = (respond(headers).json()["id"] for headers in (owner, other))
        assert respond(owner, previous_response_id=owners).status_code == 200
        assert respond(other, previous_response_id=others).status_code == 200
        refused, unknown = (respond(other, previous_response_id=id) for id in (owners, "resp_0"))
        assert (refused.status_code, refused.text.replace(owners, "resp_0")) == (400, unknown.text)


@pytest.mark.parametrize(("limit", "value"), [("MAX_STORED_RESPONSES", 2), ("MAX_STORED_BYTES", 70)])
def test_the_store_forgets_the_least_recently_used(monkeypatch, limit, value):
    monkeypatch.setattr(response_store, limit, value)
    store = ResponseStore()
    store.put("a", HI)
    store.put("b", HI)
    store.get("a")
    store.put("c", HI)
    assert store.get("a") == store.get("c") == HI
    with pytest.raises(InvalidRequestError, match="not stored"):
        store.get("b")


@pytest.mark.parametrize(
    ("path", "field", "on", "off"),
    [
        ("/api/chat", "messages", {}, {"truncate": False}),
        (RESPONSES, "input", {"truncation": "auto"}, {}),
        (CHAT, "messages", {"truncate": True}, {}),
    ],
)
def test_the_oldest_turns_go_and_the_system_prompt_stays(tiny, path, field, on, off):
    def chat(turns):
        return {field: [SYSTEM, *TURN * turns, *HI]}

    kept = 100 - int(ask(tiny, path, **chat(100), **on).headers[DROPPED_MESSAGES_HEADER]) // 2
    assert kept > 0
    assert prompt_size(tiny, path, **chat(100), **on) == prompt_size(tiny, path, **chat(kept), **off)
    assert DROPPED_MESSAGES_HEADER not in ask(tiny, path, **chat(kept), **on).headers
    long_last_turn = {field: [*TURN, {"role": "user", "content": "word " * 1000}]}
    for changes in (chat(kept + 2) | off, long_last_turn | on):
        reply = tiny.post(path, json=BODIES[path] | changes)
        assert (reply.status_code, "the context holds" in reply.text) == (400, True)
