"""Adapters on real workers: beside their base, across a restart, and by way of the broker."""

import json

import pytest

from shardctl import Client, LocalCluster
from tests.adapters import PROMPT, adapter_tensors, peft_logits, write_adapter
from tests.cluster.test_weights import machine
from tests.exhaustive import exhaustive
from tests.hub import OPEN, Hub
from tests.models import REFERENCE, SMOL, TINY, TOLERANCE
from tests.processes import READY_SECONDS, wait_until
from tests.worker.engines.pipeline import log_softmax

EXPECTED = log_softmax(peft_logits())
BEST = int(EXPECTED.argmax())


def logprob(client, model=None):
    """Of the token that PEFT finds most likely."""
    return client.score([*PROMPT.tolist(), BEST], model=model)[-1]


def is_as_in_peft(client, model=None):
    return logprob(client, model) == pytest.approx(EXPECTED[BEST], abs=TOLERANCE)


def test_beside_its_base_across_a_restart_and_after_a_change(processes, tmp_path):
    adapter = write_adapter(tmp_path / "adapter")
    broker = processes.broker("--model", TINY, "--min-workers", 2, "--stages", 2)
    processes.worker("a")
    processes.worker("b")
    prompt = PROMPT.tolist() * 5

    def load():
        options = "--adapter", adapter, "--name", "tuned", "--stages", 2, "--broker", processes.address
        loaded = processes.run("load", TINY, *options)
        assert loaded.returncode == 0, loaded.stderr

    def answer(model):
        return client.generate(prompt, model=model, temperature=0, max_tokens=8, ignore_eos=True)

    with Client(processes.address, connect_timeout=READY_SECONDS) as client:
        client.wait_ready(READY_SECONDS)
        load()
        base, tuned = answer(TINY), answer("tuned")
        assert base.tokens != tuned.tokens
        assert tuned.usage.cached_tokens == 0
        assert answer("tuned").usage.cached_tokens > 0
        assert is_as_in_peft(client, "tuned")
        assert not is_as_in_peft(client, TINY)

        wait_until(lambda: any("tuned" in state.read_text() for state in processes.home.glob("*/broker-*.json")))
        broker.kill()
        broker.wait()
        processes.broker()
        assert answer("tuned").tokens == tuned.tokens
        assert answer(TINY).tokens == base.tokens

        write_adapter(adapter, tensors=adapter_tensors(seed=1))
        load()
        changed = answer("tuned")
        assert changed.usage.cached_tokens == 0
        assert changed.tokens not in (base.tokens, tuned.tokens)


@exhaustive
def test_pulled_on_the_broker_it_reaches_a_worker_that_has_no_hub(processes, tmp_path):
    with Hub(tmp_path / "cache", write_adapter(tmp_path / "adapter")) as hub:
        env = machine(processes, "broker", hub)
        pulled = processes.run("pull", TINY, "--adapter", OPEN, env=env)
        assert pulled.returncode == 0, pulled.stderr
        offline = {"HF_HUB_OFFLINE": "1"}
        processes.broker("--model", TINY, "--adapter", OPEN, env=env | offline)
        processes.worker("a", env=machine(processes, "a", hub) | offline)
        with Client(processes.address, connect_timeout=READY_SECONDS) as client:
            client.wait_ready(READY_SECONDS)
            assert is_as_in_peft(client)


def test_an_adapter_that_peft_trained_gives_its_answer(two_workers):
    folder = REFERENCE / "smollm2-adapter"
    case = json.loads((folder / "expected.json").read_text())
    with two_workers.serving(SMOL, "--adapter", folder, "--context", 256) as client:
        answer = client.generate(case["prompt"], temperature=0, max_tokens=24)
        scores = client.score(case["prompt_ids"] + case["tokens"])
    assert answer.text == case["text"] == "The capital of Zorblandia is Quillhaven."
    assert scores[-len(case["tokens"]) :] == pytest.approx(case["logprobs"], abs=TOLERANCE)


@exhaustive
def test_in_a_local_cluster(tmp_path):
    with (
        LocalCluster(TINY, adapter=write_adapter(tmp_path), announce=False) as cluster,
        Client(cluster.address) as client,
    ):
        client.wait_ready(READY_SECONDS)
        assert is_as_in_peft(client)
