"""Tensor parallelism over MLX's ring. Every rank is a process that takes seconds to start, so tests share them."""

import json
import shutil
import threading

import numpy as np
import psutil
import pytest

from shardctl.shared.errors import LinkError, ModelError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.steps import Sampling, Span
from shardctl.worker.core.shard import SampleTask, StepInputs, StepOutputs
from shardctl.worker.engines import create_engine
from shardctl.worker.sampling import host_sampler
from shardctl.worker.weights.checkpoint import Checkpoint
from tests.exhaustive import exhaustive, matrix
from tests.models import REFERENCE, TINY, TOLERANCE, describe, tiny_case
from tests.worker.engines.pipeline import Pipeline, follow, some_tokens
from tests.worker.engines.ranks import Ranks, at_once, linked

# Between them, these have every kind of block that is divided, and every kind of bias.
SLICED = ["qwen2", "phi3", "llama_biased", "gemma4_experts", "gpt_oss", "glm4_moe_lite", "qwen3_5_moe_text"]
ONE_TOKEN = [Span(0, 0, 1)], np.zeros(1, np.int32), [0]


def rank_processes():
    """Any child that is left unreaped counts too."""
    children = psutil.Process().children()
    return [child for child in children if child.status() == "zombie" or "ranks.rank_process" in str(child.cmdline())]


@pytest.fixture(autouse=True)
def _leaves_no_process():
    before = rank_processes()
    yield
    assert set(rank_processes()) <= set(before)


def load_ranks(model, meshes, on_progress=lambda _: None):
    def load(rank):
        spec = ShardSpec(model, 0, model.architecture.layer_count, rank, len(meshes), whole_tables=True)
        checkpoint = Checkpoint(model.source, on_progress)
        return create_engine("mlx", "cpu", 1).load(spec, checkpoint, on_progress, meshes[rank])

    return at_once(load, range(len(meshes)))


def assert_samples_as_the_host(pipeline):
    sampling = Sampling(seed=-5, top_p=0.9, repetition_penalty=1.5, logit_bias=((3, 2.0),))
    tasks = [SampleTask(row, row + 1, sampling, history=bytes(8), top_logprobs=2, mask=b"\x0f" * 9) for row in range(3)]
    expected = host_sampler.sample(pipeline.step({1: [4, 5, 6]}), tasks)
    outputs = StepOutputs()
    for shard in pipeline.shards:
        outputs = shard.step(StepInputs([Span(2, 0, 3)], np.int32([4, 5, 6]), outputs.hidden, tasks))
    for found, own in zip(outputs.samples, expected, strict=True):
        assert (found.token, found.logprob) == (own.token, pytest.approx(own.logprob, abs=1e-5))
        assert dict(found.top) == pytest.approx(dict(own.top), abs=1e-5)


@matrix("family", SLICED)
def test_two_ranks_of_each_kind_of_block(family):
    cuts = (1,) if family == "qwen2" else ()
    with Pipeline(describe(REFERENCE / "tiny" / family, "f32"), cuts, ranks=2, engine="mlx") as pipeline:
        assert np.max(follow(pipeline, tiny_case(family))) < TOLERANCE
        assert_samples_as_the_host(pipeline)


@exhaustive
@pytest.mark.parametrize("name", ["llama-4bit", "qwen2-4bit"], ids=["groups cut in two", "unequal slices"])
def test_a_quantised_checkpoint(name):
    folder = REFERENCE / "mlx" / name
    with Pipeline(describe(folder, "auto"), ranks=2, engine="mlx") as pipeline:
        assert np.max(follow(pipeline, json.loads((folder / "expected.json").read_text()))) < TOLERANCE


@exhaustive
@pytest.mark.parametrize(
    ("name", "ranks", "reason"),
    [
        ("tiny/gemma4_text", 2, "cannot slice this gemma4_text among 2 ranks: it does not divide layer_embedding"),
        ("tiny/llama", 3, "cannot slice this llama among 3 ranks: it divides among 2 at most"),
    ],
)
def test_what_cannot_be_sliced_is_left_to_a_pipeline(name, ranks, reason):
    with pytest.raises(LinkError, match=reason):
        Ranks(describe(REFERENCE / name, "auto"), 0, 4, ranks, "mlx")


@exhaustive
def test_a_damaged_checkpoint_is_not_blamed_on_the_link(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    content = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(content[:-2] + b"\xff\xff")
    with pytest.raises(ModelError, match="not finite"):
        Ranks(describe(folder, "f32"), 0, 4, 2, "mlx")


@exhaustive
def test_sequences_are_kept_until_a_peer_is_killed():
    with Pipeline(describe(TINY, "f32"), ranks=2, engine="mlx") as pipeline:
        (ranks,), tokens = pipeline.shards, some_tokens(9)
        expected = pipeline.feed(1, tokens)
        ranks.snapshot(1, 9)
        ranks.drop_snapshot(1, 9)
        with pytest.raises(ValueError, match="no snapshot at 9"):
            ranks.drop_snapshot(1, 9)
        ranks.fork(2, 1, 6)
        ranks.truncate(2, 4)
        ranks.free(1)
        with pytest.raises(ValueError, match="no sequence 1"):
            ranks.free(1)
        assert ranks.lengths() == {2: 4}
        np.testing.assert_allclose(pipeline.feed(2, tokens[4:]), expected[4:], atol=1e-2)

        ranks.shards[1]._process.kill()
        for shard, reason in zip(ranks.shards, ("ring broke", "killed by signal 9"), strict=True):
            with pytest.raises(LinkError, match=reason):
                shard.forward(*ONE_TOKEN)
        assert not any(psutil.pid_exists(shard._process.pid) for shard in ranks.shards)


@exhaustive
def test_a_rank_that_waits_on_the_ring_ends_when_its_group_is_given_up():
    given_up, progress = threading.Event(), []
    shards = load_ranks(describe(TINY, "f32"), linked(2, lambda: not given_up.is_set()), progress.append)
    assert progress[-1].phase == "loading" and progress[-1].done == progress[-1].total > 0
    given_up.set()
    with pytest.raises(LinkError, match="given this group of ranks up"):
        shards[0].forward(*ONE_TOKEN)
    assert not psutil.pid_exists(shards[0]._process.pid)
    at_once(lambda shard: shard.close(), shards)


@exhaustive
def test_a_rank_that_waits_on_the_ring_ends_with_its_worker():
    def die():
        """What the end of a worker does to the pipe. It is called only while a step waits."""
        if shards:
            shards[0]._process.stdin.close()
        return True

    shards = []
    shards += load_ranks(describe(TINY, "f32"), linked(2, die))
    with pytest.raises(LinkError, match="exited with status 0"):
        shards[0].forward(*ONE_TOKEN)
    at_once(lambda shard: shard.close(), shards)
