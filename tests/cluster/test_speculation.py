"""Drafts on real processes: they change no bit of an answer. A model's own `q8` form is its draft model."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from shardctl import Client, ModelError
from shardctl.client.admin import AdminClient
from tests.checkpoints import edit_json
from tests.cluster.streams import is_empty, stages, totals, wait_for_stages
from tests.engines import need
from tests.exhaustive import matrix
from tests.models import REFERENCE, SMOL, TINY, TOLERANCE
from tests.processes import READY_SECONDS, Processes, wait_until

EAGER = [sys.executable, str(Path(__file__).with_name("eager_broker.py"))]
STORY = [{"role": "user", "content": "Tell me a story about a fox."}]
TOKENS = 48
SEEDED = {"temperature": 1.0, "seed": 5, "ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {"name_of_the_animal": {"type": "string", "maxLength": 12}, "legs": {"enum": [2, 4]}},
    "required": ["name_of_the_animal", "legs"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "describe_animal", "parameters": SCHEMA}}
OPTIONS = {
    "greedy": {"temperature": 0, "ignore_eos": True},
    "seeded": SEEDED,
    "filters and penalties": SEEDED | {"top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
    "a stop": SEEDED | {"stop": ["."]},
    "alternatives": SEEDED | {"logprobs": 3},
    "a schema": {"seed": 5, "json_schema": SCHEMA},
    "a tool": {"seed": 5, "tools": [TOOL], "tool_choice": "required"},
}


def answer(client, prompt=STORY, **options):
    """Return all that must not depend on drafts, and the usage."""
    reply = client.generate(prompt, **{"max_tokens": TOKENS, "prefix_cache": False} | options)
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    return (reply.tokens, reply.logprobs, reply.top_logprobs, reply.text, reply.finish_reason, calls), reply.usage


def assert_drafts_change_nothing(client, prompt=STORY, **options):
    plain, plain_usage = answer(client, prompt, speculate=False, **options)
    drafted, usage = answer(client, prompt, **options)
    assert drafted == plain
    assert plain_usage.drafted_tokens == 0 < usage.accepted_tokens <= usage.drafted_tokens
    return plain


def wait_for_draft_model(client, index=0):
    def is_loaded():
        shard = client.status()["models"][index]["draft_shard"]
        return shard and shard["state"] == "ready"

    wait_until(is_loaded, READY_SECONDS)


class Drafting:
    """SmolLM2 and its draft model on as many stages as there are workers, up to three."""

    def __init__(self, processes, client):
        self.processes, self.client, self.workers = processes, client, {}
        self.broker = processes.broker(
            "--model", SMOL, "--draft", SMOL, "--stages", 3, "--context", 1024, program=EAGER
        )

    def use_stages(self, count):
        self.workers = {name: worker for name, worker in self.workers.items() if worker.poll() is None}
        for name in [name for name in "abc" if name not in self.workers][: max(count - len(self.workers), 0)]:
            self.workers[name] = self.processes.worker(name)
        while len(self.workers) > count:
            self.workers.popitem()[1].kill()
        wait_for_stages(self.client, count)
        wait_for_draft_model(self.client)

    def assert_survives(self, fault):
        self.use_stages(3)
        (tokens, logprobs, *_), _ = answer(self.client, speculate=False, **SEEDED)
        before, events = totals(self.client), []
        for event in self.client.stream(STORY, max_tokens=TOKENS, prefix_cache=False, **SEEDED):
            events += [(event.token, event.logprob)] if event.token is not None else []
            if len(events) == 10:
                now = totals(self.client)
                fault()
        assert events == list(zip(tokens, logprobs, strict=True))
        assert now["generated_tokens"] - before["generated_tokens"] < TOKENS, "the fault came too late"
        assert now["accepted_tokens"] > before["accepted_tokens"]


@pytest.fixture(scope="module")
def drafting(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("drafting")) as processes, Client(processes.address) as client:
        yield Drafting(processes, client)


@pytest.fixture(scope="module")
def first_answers():
    """By case: whichever split gave it first."""
    return {}


@matrix("case", OPTIONS, quick=list(OPTIONS))
@matrix("count", [1, 2, 3], quick=[2])
def test_drafts_change_no_bit_on_any_split(drafting, first_answers, count, case):
    drafting.use_stages(count)
    found = assert_drafts_change_nothing(drafting.client, **OPTIONS[case])
    assert found == first_answers.setdefault(case, found)


@matrix("index", [0, 1, 2], quick=[2], ids=["first", "middle", "last"])
def test_a_killed_worker(drafting, index):
    def kill():
        victim = drafting.workers[stages(drafting.client)[index]]
        victim.kill()
        victim.wait()

    drafting.assert_survives(kill)
    wait_for_draft_model(drafting.client)  # on a survivor, if it was on the victim


def test_a_restarted_broker_remembers_the_draft_model(drafting):
    def restart():
        drafting.broker.kill()
        drafting.broker.wait()
        drafting.broker = drafting.processes.broker("--min-workers", 3, program=EAGER)

    drafting.assert_survives(restart)
    wait_for_draft_model(drafting.client)
    wait_until(lambda: is_empty(drafting.client))


def test_status_and_plan_show_the_draft_model(drafting):
    drafting.use_stages(3)
    answer(drafting.client, **SEEDED)
    where = "--broker", drafting.processes.address
    shown = drafting.processes.run("status", *where).stdout
    assert f"drafts with {SMOL}" in shown
    assert "% of drafts right" in shown
    plan = json.loads(drafting.processes.run("plan", SMOL, "--draft", SMOL, "--json", *where).stdout)
    assert plan["draft_shard"]["memory_bytes"] > 135e6
    assert plan["drafted_tokens_per_second"] > 0


def test_a_draft_model_with_another_vocabulary_is_refused_by_name(drafting):
    with AdminClient(drafting.processes.address) as client, pytest.raises(ModelError) as refusal:
        client.load(TINY, draft=SMOL, wait=False)
        client.wait_ready(READY_SECONDS, model=TINY)
    assert f"The draft model {SMOL} has another vocabulary than {TINY}" in str(refusal.value)


def serve_tiny(processes, client, family, engine):
    folder = str(shutil.copytree(REFERENCE / "tiny" / family, processes.folder / family))
    processes.broker("--model", folder, "--draft", folder, "--dtype", "f32", "--stages", 2, program=EAGER)
    for name in "ab":
        processes.worker(name, "--engine", need(engine))
    wait_for_stages(client, 2)
    wait_for_draft_model(client)


@matrix("family", ["qwen3_5_text", "gemma4_text"])
def test_recurrent_and_sliding_layers_are_rolled_back(processes, family):
    with Client(processes.address) as client:
        serve_tiny(processes, client, family, "cpu")
        for seed in range(4):
            assert_drafts_change_nothing(client, [1, 2, 3, seed], **SEEDED | {"seed": seed, "max_tokens": 100})
        assert totals(client)["accepted_tokens"] < totals(client)["drafted_tokens"], "no draft was wrong"


@matrix("engine", ["mlx", "tinygrad"], quick=[])
def test_other_engines_give_the_same_tokens(processes, engine):
    with Client(processes.address) as client:
        serve_tiny(processes, client, "qwen3_5_text" if engine == "mlx" else "llama", engine)
        (tokens, logprobs, *_), _ = answer(client, [1, 2, 3], speculate=False, **SEEDED)
        drafted, usage = answer(client, [1, 2, 3], **SEEDED)
    assert drafted[:2] == (tokens, pytest.approx(logprobs, abs=TOLERANCE))
    assert usage.accepted_tokens > 0


def test_look_up_is_on_by_default_and_shows_over_http(smol_cluster):
    body = {"prompt": "red green blue " * 8, "max_tokens": 40, "temperature": 0, "ignore_eos": True}
    drafted, plain = (
        httpx.post(f"{smol_cluster.url}/v1/completions", json=body | more, timeout=60).json()
        for more in ({}, {"speculate": False})
    )
    assert drafted["choices"] == plain["choices"]
    right, none = (
        each["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] for each in (drafted, plain)
    )
    assert (right > 10, none) == (True, 0)
    metrics = httpx.get(f"{smol_cluster.url}/metrics").text.splitlines()
    assert (
        next(float(line.split()[1]) for line in metrics if line.startswith("shardctl_accepted_tokens_total")) >= right
    )


@matrix("family", ["llama", "qwen3_5_text"], quick=["llama"])
def test_eight_requests_that_arrive_together_compute_their_prefix_once(processes, family):
    folder = shutil.copytree(REFERENCE / "tiny" / family, processes.folder / family)
    edit_json(folder / "config.json", max_position_embeddings=2048)
    processes.broker("--model", folder, "--kv-tokens", 16384, "--stages", 2, "--min-workers", 2)
    prefix = [(index * 37) % 251 for index in range(1500)]
    prompts = [[*prefix, 251 + number // 4, number] for number in range(8)]
    with Client(processes.address) as client, ThreadPoolExecutor(len(prompts)) as pool:
        # They wait for the workers, so that all are there at the first step.
        replies = pool.map(lambda prompt: answer(client, prompt, prefix_cache=True, **SEEDED), prompts)
        wait_until(lambda: client.status()["requests"]["queued"] == len(prompts), READY_SECONDS)
        for name in "ab":
            processes.worker(name)
        answers, usages = zip(*replies, strict=True)
        assert sum(usage.prompt_tokens - usage.cached_tokens for usage in usages) <= 1.3 * len(prefix)
        assert list(answers[::3]) == [answer(client, prompt, **SEEDED)[0] for prompt in prompts[::3]]
