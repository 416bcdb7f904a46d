"""What the real clients' checks leave out: refusals, error shapes, several choices, thinking, and streamed calls."""

import json
import shutil

import anthropic
import ollama
import openai
import pytest

from shardctl import Client, LocalCluster, Reply, ToolCall
from shardctl.client.gateway.dialects.ollama import _tool_calls
from tests.checkpoints import edit_json
from tests.cli.outcomes import reply_of
from tests.exhaustive import exhaustive, matrix
from tests.models import SMOL, TINY
from tests.processes import READY_SECONDS

HI = [{"role": "user", "content": "Hi"}]
CHAT, COMPLETE, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: {"messages": HI, "max_tokens": 2},
    COMPLETE: {"prompt": "Hi", "max_tokens": 2},
    RESPONSES: {"input": "Hi", "max_output_tokens": 2},
    MESSAGES: {"messages": HI, "max_tokens": 2},
    "/api/chat": {"messages": HI, "options": {"num_predict": 2}},
    "/api/generate": {"prompt": "Hi", "options": {"num_predict": 2}},
}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}


def message_of(reply, path):
    """Having checked that it is in the shape of that API."""
    body = reply.json()
    if path.startswith("/api"):
        assert list(body) == ["error"]
        return body["error"]
    assert body.get("type") == ("error" if path == MESSAGES else None)
    assert body["error"]["type"]
    return body["error"]["message"]


@pytest.mark.parametrize("path", BODIES)
def test_every_route_has_a_default_model_and_its_own_error_shape(tiny, path):
    assert tiny.post(path, json=BODIES[path]).status_code == 200
    for changes, status, cause in (({"model": "other"}, 404, "other"), ({"guided_regex": "a"}, 400, "guided_regex")):
        reply = tiny.post(path, json=BODIES[path] | changes | {"stream": True})
        assert (reply.status_code, cause in message_of(reply, path)) == (status, True)
    for content in (b"", b"[]", b'{"a": "\xff"}', b"[" * 100_000, b'{"model": "\\ud800"}'):
        reply = tiny.post(path, content=content)
        assert (reply.status_code, "JSON" in message_of(reply, path)) == (400, True)
    assert (tiny.get(path).status_code, "no route" in message_of(tiny.get(path), path)) == (405, True)


FIELDS = [
    *("model", "messages", "prompt", "input", "system", "instructions", "tools", "tool_choice", "stop", "seed", "n"),
    *("response_format", "text", "format", "options", "logit_bias", "logprobs", "top_logprobs", "thinking", "top_p"),
]
ODD_VALUES = [None, "", -1, 10**30, 1.5, True, [], [None], [[]], [{}], {}, {"type": None}, [{"type": []}], {"1": {}}]
ODD_TURNS = [
    {
        "role": "assistant",
        "content": [{"type": "tool_use"}],
        "tool_calls": [{"function": {"name": "f", "arguments": 1}}],
    },
    {"role": "assistant", "content": "", "tool_calls": "f", "type": "reasoning"},
    {"role": "user", "content": [{"type": "tool_result", "content": 5}, {"type": "text"}]},
    {"role": ["user"], "content": {"a": 1}, "type": "function_call"},
]


@matrix("path", BODIES)
def test_no_odd_value_is_a_server_error(tiny, path):
    tries = [{field: value} for field in FIELDS for value in ODD_VALUES]
    tries += [{"input" if path == RESPONSES else "messages": [*HI, turn]} for turn in ODD_TURNS]
    replies = [(changes, tiny.post(path, json=BODIES[path] | changes)) for changes in tries]
    assert [(changes, reply.text) for changes, reply in replies if reply.status_code not in (200, 400, 404)] == []


@pytest.mark.parametrize(
    ("path", "changes", "cause"),
    [
        (CHAT, {"modalities": ["audio"]}, 'only as ["text"]'),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (CHAT, {"tools": [{"type": "custom", "custom": {}}]}, "only functions"),
        (CHAT, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        (CHAT, {"n": 129}, "128"),
        (COMPLETE, {"suffix": "end"}, "suffix needs a model with fill-in"),
        ("/api/generate", {"suffix": "end"}, "suffix needs a model with fill-in"),
        (COMPLETE, {"suffix": "end", "prompt": [1, 2]}, "suffix needs a prompt that is text"),
        (COMPLETE, {"suffix": "end", "echo": True}, "suffix and echo"),
        (COMPLETE, {"best_of": 3}, "best_of"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ("/api/chat", {"options": {"typical_p": 0.5}}, "options.typical_p"),
        ("/api/chat", {"options": {"repeat_penalty": 1.1, "repeat_last_n": -2}}, "options.repeat_last_n"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (MESSAGES, {"mcp_servers": [{"name": "notes"}]}, "mcp_servers"),
        ("/api/chat", {"messages": [HI[0] | {"images": ["AAAA"]}]}, "picture"),
        ("/api/generate", {"context": [1, 2]}, "context"),
    ],
)
def test_what_would_change_the_answer_is_refused(tiny, path, changes, cause):
    reply = tiny.post(path, json=BODIES[path] | changes)
    assert (reply.status_code, cause in message_of(reply, path)) == (400, True)


def test_each_of_n_choices_is_the_answer_to_its_own_seed(tiny, client):
    body = {"messages": HI, "n": 3, "seed": 5, "max_tokens": 30, "ignore_eos": True, "user": "me"}
    expected = [client.generate(HI, seed=seed, max_tokens=30, ignore_eos=True) for seed in (5, 6, 7)]
    whole, streamed = tiny.post(CHAT, json=body).json(), ["", "", ""]
    for line in tiny.post(CHAT, json=body | {"stream": True}).text.split("\n\n")[:-2]:
        (choice,) = json.loads(line.removeprefix("data: "))["choices"]
        streamed[choice["index"]] += choice["delta"].get("content", "")
    assert [choice["message"]["content"] for choice in whole["choices"]] == streamed == [r.text for r in expected]
    assert (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (len(expected[0].prompt_ids), 90)


def test_an_echo_alone_and_streamed(tiny, client):
    body = {"prompt": "Hé🦙", "echo": True, "logprobs": 0, "max_tokens": 0}
    whole = tiny.post(COMPLETE, json=body).json()
    assert (whole["choices"][0]["text"], whole["usage"]["completion_tokens"]) == ("Hé🦙", 0)
    assert whole["choices"][0]["logprobs"]["token_logprobs"] == [None, *client.score("Hé🦙")]
    lines = tiny.post(COMPLETE, json=body | {"stream": True}).text.split("\n\n")[:-2]
    assert "".join(json.loads(line.removeprefix("data: "))["choices"][0]["text"] for line in lines) == "Hé🦙"


def test_one_conversation_has_the_same_prompt_everywhere(tiny, tiny_cluster, client, processes):
    """Log-probabilities are the same to the bit only if every id of the prompt is."""
    system, question = {"role": "system", "content": "Be brief."}, "Grüße <eos>"
    messages = [system, {"role": "user", "content": question}]
    expected = client.generate(messages, temperature=0, max_tokens=4)
    options = ("--broker", tiny_cluster.address, "--system", system["content"], "--max-tokens=1", "--json")
    assert reply_of(processes.run("generate", question, *options))["prompt_ids"] == expected.prompt_ids

    greedy = {"temperature": 0, "max_tokens": 4}
    chat = tiny.post(CHAT, json={"messages": messages, "logprobs": True} | greedy).json()["choices"][0]["logprobs"]
    body = {"input": question, "instructions": system["content"], "temperature": 0, "max_output_tokens": 4}
    response = tiny.post(RESPONSES, json=body | {"top_logprobs": 1}).json()["output"][0]["content"][0]
    body = {"prompt": question, "system": system["content"], "options": {"temperature": 0, "num_predict": 4}}
    generated = tiny.post("/api/generate", json=body | {"logprobs": True, "stream": False}).json()
    for entries in (chat["content"], response["logprobs"], generated["logprobs"]):
        assert [entry["logprob"] for entry in entries] == expected.logprobs
    message = tiny.post(MESSAGES, json={"system": system["content"], "messages": messages[1:]} | greedy).json()
    assert (message["content"][0]["text"], message["usage"]["cache_read_input_tokens"]) == (
        expected.text,
        len(expected.prompt_ids) - 1,
    )


def test_an_answer_that_has_been_begun_goes_on(base_url):
    turns = [
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": "The capital of"},
    ]
    client = anthropic.Anthropic(base_url=base_url, api_key="unused")
    message = client.messages.create(model=SMOL, messages=turns, max_tokens=9, extra_body={"temperature": 0})
    assert message.content[0].text == " France is Paris."


def test_calls_stream_in_responses_and_messages_and_come_back(base_url):
    client, tools = (
        openai.OpenAI(base_url=f"{base_url}/v1", api_key="unused"),
        [{"type": "function", "name": "go", "parameters": CITY}],
    )
    with client.responses.stream(
        model=SMOL, input=HI, tools=tools, tool_choice={"type": "function", "name": "go"}
    ) as stream:
        deltas = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        (call,) = stream.get_final_response().output
    assert (call.name, call.arguments, "".join(deltas)) == ("go", '{"city": "Oslo"}', '{"city": "Oslo"}')

    def size(result):
        items = [*HI, call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": result}]
        return client.responses.create(model=SMOL, input=items, tools=tools, max_output_tokens=1).usage.input_tokens

    assert size("cold and wet") == size("cold") + 2

    body = {"model": SMOL, "messages": HI, "tools": [{"name": "go", "input_schema": CITY}]}
    body["tool_choice"] = {"type": "any", "disable_parallel_tool_use": True}
    client = anthropic.Anthropic(base_url=base_url, api_key="unused")
    with client.messages.stream(max_tokens=64, **body) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, message.content[0].input) == ("tool_use", {"city": "Oslo"})
    cut = client.messages.create(max_tokens=message.usage.output_tokens - 11, **body)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})
    assert [model.display_name for model in client.models.list()] == [SMOL]


def test_ollama_preloads_lists_and_takes_a_form(tiny, tiny_cluster):
    client = ollama.Client(tiny_cluster.url)
    assert (client.generate(f"{TINY}:latest").done_reason, [m.model for m in client.ps().models]) == ("load", [TINY])
    form = {"content-type": "application/x-www-form-urlencoded"}
    reply = tiny.post("/api/generate", content=json.dumps(BODIES["/api/generate"]), headers=form)
    assert (reply.headers["content-type"], json.loads(reply.text.splitlines()[-1])["eval_count"]) == (
        "application/x-ndjson",
        2,
    )


@exhaustive
def test_thinking_comes_apart_from_the_answer_everywhere(tmp_path, processes):
    """The template opens a thought and the tiny model rambles, so all that it writes is thinking."""
    folder = shutil.copytree(TINY, tmp_path / "model")
    edit_json(folder / "config.json", max_position_embeddings=2048)
    ending = "{{ '<think></think>' if enable_thinking is false else '<think>' }}"
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}" + ending)
    with LocalCluster(folder, 1, http=True) as cluster, Client(cluster.address) as client:
        client.wait_ready(READY_SECONDS)
        reply = client.generate(HI, temperature=0, max_tokens=30)
        assert (reply.text, len(reply.thinking) > 5) == ("", True)
        assert client.generate(HI, temperature=0, max_tokens=30, thinking=False).thinking == ""
        printed = processes.run("generate", "Hi", "--broker", cluster.address, "--temperature=0", "--max-tokens=30")
        assert (printed.stdout, reply.thinking[0] in printed.stderr) == ("", True)

        oai, greedy = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="-"), {"model": "default", "temperature": 0}
        chunks = oai.chat.completions.create(messages=HI, max_tokens=30, stream=True, **greedy)
        thoughts = ["".join(getattr(chunk.choices[0].delta, "reasoning_content", "") for chunk in chunks)]
        unthinking = {"chat_template_kwargs": {"enable_thinking": False}}
        answer = oai.chat.completions.create(messages=HI, max_tokens=30, extra_body=unthinking, **greedy)
        assert (
            answer.choices[0].message.content == client.generate(HI, temperature=0, max_tokens=30, thinking=False).text
        )
        with oai.responses.stream(input=HI, max_output_tokens=30, **greedy) as stream:
            thoughts.append(list(stream)[-1].response.output[0].content[0].text)
        body = {"model": "default", "messages": HI, "max_tokens": 30, "extra_body": {"temperature": 0}}
        with anthropic.Anthropic(base_url=cluster.url, api_key="-").messages.stream(
            thinking={"type": "adaptive"}, **body
        ) as stream:
            thoughts.append(stream.get_final_message().content[0].thinking)
        options = {"temperature": 0, "num_predict": 30}
        thoughts.append(ollama.Client(cluster.url).chat("default", HI, options=options).message.thinking)
        assert thoughts == [reply.thinking] * 4
        assert "thinking" in ollama.Client(cluster.url).show("default").capabilities


def test_ollama_gives_calls_whole():
    calls = [ToolCall(id="a", name="go", arguments='{"city": "Oslo"}'), ToolCall(id="b", name="go", arguments='{"ci')]
    reply = Reply(**dict.fromkeys(Reply.__dataclass_fields__) | {"tool_calls": calls})
    assert [ollama.Message(role="assistant", tool_calls=_tool_calls(reply)).tool_calls[0].function.arguments] == [
        {"city": "Oslo"}
    ]
    assert len(_tool_calls(reply)) == 1
