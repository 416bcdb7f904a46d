"""Recurrent and sliding layers on real processes: no split, chunk size, cache hit or failover changes a bit."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest

from shardctl.client.admin import AdminClient
from shardctl.shared.models.spec import ShardSpec
from tests.checkpoints import edit_json
from tests.cluster.conftest import FAULTY
from tests.cluster.in_process import broker_thread
from tests.cluster.streams import totals
from tests.models import REFERENCE, REWRITING_TEMPLATE, TOLERANCE, describe
from tests.processes import READY_SECONDS, Processes, wait_until

# Recurrent state; and windows, with per-layer embeddings and a shared KV cache.
FAMILIES = ["qwen3_5_text", "gemma4_text"]
CONTEXT = 4096
PROMPT = [(index * 37) % 256 for index in range(300)]
TOKENS = 20
SAMPLED = {"max_tokens": TOKENS, "seed": 3, "temperature": 1, "ignore_eos": True}


def bits(reply):
    return reply.tokens, reply.logprobs


class Served:
    """Every family twice: `whole` takes a prompt in long chunks, and `split` in short ones on two stages."""

    def __init__(self, processes, client, workers):
        self.processes, self.client, self.workers = processes, client, workers
        self.whole = {family: self.load(family, stages=1) for family in FAMILIES}
        self.split = {family: self.load(family, stages=2) for family in FAMILIES}

    def workers_of(self, model):
        (status,) = (each for each in self.client.status()["models"] if each["id"] == model)
        return [shard["worker"] for shard in status["shards"]]

    def expected(self, family, prompt, **options):
        return bits(self.client.generate(prompt, model=self.whole[family], prefix_cache=False, **SAMPLED | options))

    def cached_tokens(self, family, prompt, **options):
        """Also requires the bits of an answer that used neither a split nor the cache."""
        reply = self.client.generate(prompt, model=self.split[family], **SAMPLED | options)
        assert bits(reply) == self.expected(family, prompt, **options)
        return reply.usage.cached_tokens

    def load(self, family, stages, context=CONTEXT):
        folder = shutil.copytree(REFERENCE / "tiny" / family, self.processes.folder / f"{family}-{stages}")
        edit_json(folder / "config.json", max_position_embeddings=context)
        (folder / "chat_template.jinja").write_text(REWRITING_TEMPLATE)
        self.client.load(str(folder), dtype="f32", context=context, stages=stages, replicas=1, wait=False)
        self.client.wait_ready(READY_SECONDS, model=str(folder))
        assert len(self.workers_of(str(folder))) == stages
        return str(folder)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("bounded")) as processes:
        env = {"FAULT_FILE": str(processes.folder / "fault")}
        workers = {name: processes.worker(name, program=FAULTY, env=env) for name in "ab"}
        with (
            broker_thread(processes.port, None, min_workers=2, chunk_tokens=29),
            AdminClient(processes.address) as client,
        ):
            yield Served(processes, client, workers)


@pytest.mark.parametrize("family", FAMILIES)
def test_forks_from_every_kind_of_snapshot(served, family):
    answer, _ = served.expected(family, PROMPT)
    assert served.cached_tokens(family, PROMPT) == 0
    assert served.cached_tokens(family, PROMPT) == len(PROMPT) - 1
    assert served.cached_tokens(family, [*PROMPT, *answer, 1, 2]) == len(PROMPT) + TOKENS - 1
    assert served.cached_tokens(family, [*PROMPT[:280], 1, 2]) == 256
    with ThreadPoolExecutor(4) as pool:
        hits = pool.map(lambda seed: served.cached_tokens(family, [*PROMPT[:280], 3, seed], seed=seed), range(4))
        assert min(hits) >= 280


@pytest.mark.parametrize(("family", "thinking"), list(zip(FAMILIES, cycle([True, False]))))
def test_a_chat_reuses_its_system_prompt_and_all_that_the_template_keeps(served, family, thinking):
    system = {"role": "system", "content": "Be brief. " * 100}
    chat = [system, {"role": "user", "content": "Which way? " * 88}]
    first = served.client.generate(chat, model=served.split[family], thinking=thinking, **SAMPLED)
    assert first.usage.prompt_tokens >= 2000
    chat += [{"role": "assistant", "content": "Left."}, {"role": "user", "content": "Why?"}]
    rewritten = "<think>\n" if thinking else "<think>\n\n</think>\n\n"
    assert served.cached_tokens(family, chat, thinking=thinking) == first.usage.prompt_tokens - len(rewritten)
    other_chat = [system, {"role": "user", "content": "Hello"}]
    assert served.cached_tokens(family, other_chat) == len(f"[system]\n{system['content']}\n[user]\n")


@pytest.mark.parametrize("family", FAMILIES)
def test_eval_scores_a_text_as_generation_does(served, family, tmp_path):
    client, text = served.client, "A window moves on." * 20
    reply = client.generate(text, model=served.whole[family], **SAMPLED)
    scores = client.score(reply.prompt_ids + reply.tokens, model=served.split[family])
    assert scores[-TOKENS:] == reply.logprobs
    (tmp_path / "text.txt").write_text(text)
    options = "--broker", served.processes.address, "--model", served.split[family], "--json"
    found = json.loads(served.processes.run("eval", tmp_path / "text.txt", *options).stdout)
    assert found["loss"] == pytest.approx(-math.fsum(scores[:-TOKENS]) / found["tokens"])


def test_sliding_layers_take_a_prompt_that_is_longer_than_their_whole_cache(served):
    """Every layer of this model slides, so its last token depends on the last 61 alone."""
    context, prompt = 16384, PROMPT * 50
    name = served.load("mistral", stages=1, context=context)
    spec = ShardSpec(describe(name, "f32", context, kv_tokens=2 * context), 0, 4)
    assert max(spec.kv_capacity(layer.held_window) for layer in spec.layer_sizes) < len(prompt)
    long, short = (served.client.generate(each, model=name, max_tokens=1, temperature=0) for each in (prompt, PROMPT))
    assert (long.tokens, long.logprobs) == (short.tokens, pytest.approx(short.logprobs, abs=TOLERANCE))


def test_a_failover_after_a_cache_hit(served):
    """It is last, since it takes a worker away."""
    client, prompt = served.client, PROMPT[::-1]
    expected = [served.expected(family, prompt) for family in FAMILIES]
    for family in FAMILIES:
        served.cached_tokens(family, prompt)
    before = totals(client)
    linger = served.processes.folder / "linger"
    linger.touch()
    with ThreadPoolExecutor(len(FAMILIES)) as pool:
        streams = [pool.submit(client.generate, prompt, model=served.split[each], **SAMPLED) for each in FAMILIES]
        wait_until(lambda: totals(client)["generated_tokens"] >= before["generated_tokens"] + 2 * len(FAMILIES))
        served.workers["b"].kill()
        assert not any(stream.done() for stream in streams)
        linger.unlink()
    replies = [stream.result() for stream in streams]
    assert [bits(reply) for reply in replies] == expected
    assert {reply.usage.cached_tokens for reply in replies} == {len(prompt) - 1}
    assert totals(client)["failovers"] >= before["failovers"] + len(FAMILIES)
