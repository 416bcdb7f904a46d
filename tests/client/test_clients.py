import asyncio
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shardctl import (
    AsyncClient,
    BrokerError,
    Client,
    ContextLengthError,
    InvalidRequestError,
    ModelNotFoundError,
    RequestTimeoutError,
    ShardctlError,
)
from shardctl.shared.net.address import Address
from tests.cluster.proxy import Proxy
from tests.models import TINY
from tests.processes import free_port, wait_until

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
# Recomputing every step makes even the tiny model slow enough to interrupt.
SLOW = {"max_tokens": 200, "ignore_eos": True, "kv_cache": False}
CONTEXT = 256


def is_idle(client):
    return client.status()["requests"] == {"running": 0, "queued": 0}


def test_a_stream_is_the_reply_a_token_at_a_time(client):
    reply = client.generate("Hello", **GREEDY, top_logprobs=3)
    *events, closing = client.stream("Hello", **GREEDY, top_logprobs=3)
    assert [event.token for event in events] == reply.tokens
    assert [event.logprob for event in events] == reply.logprobs
    assert "".join(event.text for event in [*events, closing]) == reply.text
    assert (closing.token, closing.reply.finish_reason) == (None, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 12)
    assert [top[0] for top in reply.top_logprobs] == list(zip(reply.tokens, reply.logprobs, strict=True))


def test_the_chosen_seed_repeats_the_answer(client):
    first = client.generate("Hello", temperature=1.5, max_tokens=20)
    assert client.generate("Hello", temperature=1.5, max_tokens=20, seed=first.seed).tokens == first.tokens
    assert client.generate("Hello", max_tokens=1).seed != first.seed


def test_each_sampling_option_reaches_the_last_stage(client):
    greedy = client.generate("Hello", **GREEDY | {"max_tokens": 60}).tokens
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert client.generate("Hello", **GREEDY | {"temperature": 2}, **narrow).tokens == greedy[:12]
    assert client.generate("Hello", **GREEDY, logit_bias={65: 100}).tokens == [65] * 12
    assert len(set(greedy)) < 60
    for penalty in ({"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 50}):
        assert len(set(client.generate("Hello", **GREEDY | {"max_tokens": 60}, **penalty).tokens)) > len(set(greedy))


def test_end_of_text_stops_and_is_not_shown(client):
    reply = client.generate("Hello", logit_bias={256: 100})
    assert (reply.tokens, reply.text, reply.finish_reason) == ([], "", "stop")


def test_numpy_values_and_tuples_are_taken(client):
    expected = client.generate([1, 2, 3], seed=5, max_tokens=4).tokens
    assert client.generate(np.array([1, 2, 3]), seed=np.int64(5), max_tokens=4).tokens == expected
    assert client.generate((1, 2, 3), seed=5, max_tokens=4, stop=None).tokens == expected


def test_threads_share_one_client(client):
    prompts = [f"Prompt {number}" for number in range(16)]
    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(lambda prompt: client.generate(prompt, **GREEDY).tokens, prompts))
    assert together == [client.generate(prompt, **GREEDY).tokens for prompt in prompts]


def test_submit_result_and_cancel(client):
    quick, slow = client.submit("Hello", **GREEDY), client.submit("Hello", **SLOW, request_id="slow")
    assert slow == "slow"
    with pytest.raises(InvalidRequestError, match="still running"):
        client.submit("Hello", request_id="slow")
    client.cancel(slow)
    assert client.result(slow).finish_reason == "cancelled"
    wait_until(lambda: client.result(quick).finished)
    assert client.result(quick).tokens == client.generate("Hello", **GREEDY, request_id="slow").tokens
    with pytest.raises(InvalidRequestError, match="no request 'other'"):
        client.result("other")


def generated(client):
    return client.status()["totals"]["generated_tokens"]


def test_leaving_the_loop_cancels(client):
    before = generated(client)
    for _ in client.stream("Hello", **SLOW):
        break
    wait_until(lambda: is_idle(client))
    assert generated(client) - before < 200


def test_closing_cancels_and_wakes_a_waiting_thread(tiny_cluster, client):
    other = Client(tiny_cluster.address)
    events = other.stream("Hello", **SLOW)
    next(events)
    other.close()
    assert list(events)[-1].reply.finish_reason == "cancelled"
    wait_until(lambda: is_idle(client))
    with pytest.raises(ShardctlError, match="closed"):
        other.generate("Hello")


def test_a_client_that_is_dropped_ends_its_thread(tiny_cluster):
    before = set(threading.enumerate())
    Client(tiny_cluster.address).generate("Hello", max_tokens=1)
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_a_stop_string_is_named(client):
    reply = client.generate("Hello", logit_bias={65: 100}, stop=["x", "bbb"])
    assert (reply.text, reply.finish_reason, reply.matched_stop, len(reply.tokens)) == ("", "stop", "bbb", 3)


def test_only_tokenizing_has_a_limit_of_its_own(client):
    assert len(client.generate("a" * 100_000, max_tokens=0).prompt_ids) == 100_000
    for prompt in ("a" * 300_000, "你" * 100_000, [1] * 300_000, [{"role": "user", "content": "r" * 300_000}]):
        with pytest.raises(ContextLengthError):
            client.generate(prompt, max_tokens=0)


def test_a_timeout_ends_the_request(client):
    client.status()
    with pytest.raises(RequestTimeoutError, match="0 s"):
        client.generate("Hello", **SLOW, timeout=0)
    wait_until(lambda: is_idle(client))


def test_prompts_around_the_end_of_the_context(client):
    reply = client.generate([1] * (CONTEXT - 1), ignore_eos=True, max_tokens=50)
    assert (len(reply.tokens), reply.finish_reason) == (1, "length")
    for length in (CONTEXT, CONTEXT + 1, 100 * CONTEXT):
        for prompt in ([1] * length, "a" * length):
            with pytest.raises(ContextLengthError, match=rf"{length:,} .*holds {CONTEXT}"):
                client.generate(prompt)
    assert len(client.score([1] * CONTEXT)) == CONTEXT - 1
    assert len(client.generate("Hello", **GREEDY).tokens) == 12


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (None, {}, "must be a string"),
        (b"bytes", {}, "must be a string"),
        ([1, "a"], {}, "must be a string"),
        ([True], {}, "must be a string"),
        ([1, 288], {}, "token id 288"),
        ([-1], {}, "token id -1"),
        ([2**70], {}, "cannot be sent"),
        ("\ud800", {}, "not valid Unicode"),
        pytest.param("a" * 9_000_000, {}, "limit is 8.00 MB", id="huge"),
        ([{"role": "user"}], {}, "Message 1 needs"),
        ("Hi", {"temperature": -1}, "temperature must be"),
        ("Hi", {"temperature": float("nan")}, "temperature must be"),
        ("Hi", {"temperature": "hot"}, "temperature"),
        ("Hi", {"top_p": 0}, "top_p must be"),
        ("Hi", {"top_k": -1}, "top_k must be"),
        ("Hi", {"min_p": 2}, "min_p must be"),
        ("Hi", {"max_tokens": -1}, "max_tokens must be"),
        ("Hi", {"max_tokens": 1.5}, "max_tokens"),
        ("Hi", {"seed": 2**63}, "seed must be"),
        ("Hi", {"seed": 2**70}, "seed"),
        ("Hi", {"stop": [""]}, "stop must be"),
        ("Hi", {"stop": "\ud800"}, "stop"),
        ("Hi", {"repetition_penalty": 0}, "repetition_penalty must be"),
        ("Hi", {"logit_bias": {999: 1}}, "logit_bias has the token id 999"),
        ("Hi", {"logit_bias": {"x": 1}}, "logit_bias"),
        ("Hi", {"logit_bias": {1: float("inf")}}, "logit_bias must be"),
        ("Hi", {"timeout": -1}, "timeout must be"),
        ("Hi", {"temprature": 1}, "no option 'temprature'"),
    ],
)
def test_bad_input_is_named_and_the_next_request_works(client, prompt, options, words):
    with pytest.raises(InvalidRequestError, match=words):
        client.generate(prompt, **options)
    assert client.generate("Hi", max_tokens=1, ignore_eos=True).tokens


def test_only_the_served_model_can_be_named(client):
    assert client.generate("Hi", model=TINY, **GREEDY).finished
    for ask in (lambda: client.generate("Hi", model="/etc"), lambda: client.wait_ready(model="/etc")):
        with pytest.raises(ModelNotFoundError, match="does not serve '/etc'"):
            ask()


def test_status_has_the_documented_shape(client):
    status = client.status()
    assert [(worker["name"], worker["engine"]) for worker in status["workers"]] == [
        ("worker-1", "cpu"),
        ("worker-2", "cpu"),
    ]
    (model,) = status["models"]
    assert (model["id"], model["state"]) == (TINY, "ready")
    assert [(s["layers"], s["replica"], s["rank"]) for s in model["shards"]] == [([0, 2], 0, 0), ([2, 4], 0, 0)]


def test_no_broker():
    with Client(f"127.0.0.1:{free_port()}", connect_timeout=0.2) as client:
        for ask in (client.status, client.wait_ready, lambda: client.wait_ready(0.5), lambda: client.generate("Hi")):
            with pytest.raises(BrokerError, match="No broker answers at 127"):
                ask()


def test_a_closed_stream_port_is_named(tiny_cluster):
    with (
        Proxy(Address.parse(tiny_cluster.address).port, offsets=[0]) as proxy,
        Client(proxy.address, connect_timeout=2) as client,
        pytest.raises(BrokerError, match="token stream on the next port"),
    ):
        client.status()


def test_the_async_client_mirrors_the_other(tiny_cluster, client):
    expected = client.generate("Hello", **GREEDY)

    async def use():
        async with AsyncClient(tiny_cluster.address) as other:
            await other.wait_ready(60)
            replies = await asyncio.gather(*(other.generate("Hello", **GREEDY) for _ in range(8)))
            assert [reply.tokens for reply in replies] == [expected.tokens] * 8
            assert "".join([event.text async for event in other.stream("Hello", **GREEDY)]) == expected.text
            assert await other.score("Hello") == client.score("Hello")
            id = await other.submit("Hello", **SLOW)
            await other.cancel(id)
            assert (await other.result(id)).finish_reason == "cancelled"
            with pytest.raises(ContextLengthError):
                await other.generate([1] * 999)

            before = generated(client)
            task = asyncio.create_task(other.generate("Hello", **SLOW))
            while not (await other.status())["requests"]["running"] and not task.done():
                pass
            task.cancel()
            while (await other.status())["requests"]["running"]:
                pass
            assert generated(client) - before < 200

    asyncio.run(use())
    public = {name for name in vars(Client) if not name.startswith("_")}
    assert public == {name for name in vars(AsyncClient) if not name.startswith("_")}


def test_a_client_imports_no_tokenizer_and_no_tensor_library():
    code = "import sys, shardctl; print({'numpy', 'numba', 'transformers', 'tokenizers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
