"""Records what a release's clients and its broker say to each other."""

import contextlib

import httpx

from shardctl import Client
from tests.compatibility.tap import Tap
from tests.compatibility.wire import SEED, outcome_of, start_spare_worker, tiny_hub_cluster
from tests.hub import GATED, OPEN
from tests.processes import free_port, wait_until

_HI = [{"role": "user", "content": "Hi"}]
_SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
_TOOL = {"type": "function", "function": {"name": "f", "description": "F", "parameters": _SCHEMA, "strict": True}}
_SEEDED = {"seed": SEED, "max_tokens": 8, "prefix_cache": False}
_EVERY_OPTION = {
    **{"model": OPEN, "temperature": 0.9, "top_p": 0.95, "top_k": 40, "min_p": 0.01, "stop": ["never"]},
    **{"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.3, "logit_bias": {"65": 2.5}},
    **{"logprobs": True, "top_logprobs": 2, "ignore_eos": True, "kv_cache": False, "request_id": "a", "timeout": 60},
}


def _generate(prompt, **keywords):
    return {"method": "generate", "arguments": [prompt], "keywords": _SEEDED | keywords}


_CALLS = {
    "text": _generate("Once upon"),
    "token ids": _generate([5, 6, 7], temperature=0),
    "messages": _generate([{"role": "system", "content": "Be brief."}, *_HI], thinking=False),
    "every option": _generate("Once upon", **_EVERY_OPTION),
    "stop string": _generate("Once upon", stop="bb", logit_bias={"65": 100}),
    "schema": _generate(_HI, json_schema=_SCHEMA, max_tokens=40),
    "tools": _generate(_HI, tools=[_TOOL], tool_choice="f", parallel_tool_calls=False, max_tokens=80),
    "tokenize": _generate("Once upon", max_tokens=0),
    "unknown model": _generate("Hi", model="test/absent"),
    "long prompt": _generate([5] * 2000),
    "score": {"method": "score", "arguments": ["Once upon"], "keywords": {}},
    "status": {"method": "status", "arguments": [], "keywords": {}},
}


def record_protocol(release, folder):
    conversations, calls = {}, {}

    @contextlib.contextmanager
    def tapped(name, **faults):
        with Tap(processes.port, **faults) as tap:
            yield tap
        conversations[name] = [[str(message) for message in connection] for connection in tap.connections]

    def record_call(name, tap, call):
        with Client(tap.address) as client:
            outcome = outcome_of(client, call)
        calls[name] = call | {"outcome": outcome, "connection": len(tap.connections) - 1}

    def command(tap, *arguments):
        result = processes.run(*arguments, "--broker", tap.address)
        assert result.returncode == 0, result.stderr

    with tiny_hub_cluster(folder) as processes:
        for name, call in _CALLS.items():
            with tapped(name) as tap:
                record_call(name, tap, call)
        with tapped("cached prefix") as tap, Client(tap.address) as client:
            for _ in range(2):
                reply = client.generate(list(range(80)), seed=SEED, max_tokens=2)
            assert reply.usage.cached_tokens
        with tapped("replay", lost=[3]) as tap, Client(tap.address) as client:
            client.generate("Once upon", **_SEEDED)
        with tapped("resume", lost=range(4, 100), forgets=True) as tap, Client(tap.address) as client:
            client.generate(_HI, **_SEEDED | {"json_schema": _SCHEMA, "max_tokens": 40})
        with tapped("cancel", lost=range(1, 100)) as tap, Client(tap.address) as client:
            request = client.submit("Once upon", **_SEEDED)
            wait_until(lambda: tap.is_request_over)
            client.cancel(request)
            wait_until(lambda: tap.connections[0][-1].type == "cancel")
        with tapped("gateway") as tap:
            _ask_through_a_gateway(processes, tap)
        with tapped("getplan") as tap:
            command(tap, "plan", OPEN, "--dtype", "q8", "--context", 64, "--optimize", "throughput")
        with tapped("load, fail and unload") as tap:
            order = ("--revision", "main", "--dtype", "q4", "--context", 64, "--kv-tokens", 2_000_000_000)
            command(tap, "load", GATED, "--no-wait", *order, "--stages", 1, "--replicas", 1, "--tensor-parallel", 1)
            record_call("load, fail and unload", tap, _generate("Hi", model=GATED))
            command(tap, "unload", GATED)
        start_spare_worker(processes)
        with tapped("drain") as tap:
            command(tap, "drain", "spare")
        del conversations["drain"][0][4:]  # how often the client then asks for the status depends on timing
    release.write("conversations", conversations)
    release.write("calls", calls)


def _ask_through_a_gateway(processes, tap):
    """Only a gateway asks for the tokens' bytes, or to continue a message."""
    port, seeded = free_port(), {"model": OPEN, "max_tokens": 3, "seed": SEED}
    gateway = processes.start("gateway", "--broker", tap.address, "--http-port", port)
    begun = [*_HI, {"role": "assistant", "content": "Well"}]
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=httpx.HTTPTransport(retries=8)) as http:
        http.post("/v1/completions", json=seeded | {"prompt": "Hi", "echo": True, "logprobs": 1}).raise_for_status()
        greedy = {"model": OPEN, "max_tokens": 3, "temperature": 0}
        http.post("/v1/messages", json=greedy | {"messages": begun}).raise_for_status()
    gateway.kill()
