"""What a decode step of Llama-3-8B's shape asks of CUDA's driver. The simulated card only counts it."""

import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks import random_checkpoint
from shardctl.shared.protocol.steps import Sampling, Span
from shardctl.worker.core.shard import SampleTask, StepInputs
from tests.exhaustive import matrix
from tests.models import TINY, describe
from tests.worker.engines.pipeline import load

SHAPES = {
    "4 bits": random_checkpoint.LLAMA_3_8B_4BIT,
    "bf16": replace(random_checkpoint.LLAMA_3_8B_4BIT, is_mlx_4bit=False),
}
LAYERS = 32
SAMPLING = Sampling(seed=1, temperature=0.8, top_p=0.9, top_k=40)
DEVICE = "CUDA:8"  # a card that no other test computes on


@pytest.fixture
def counting(card, monkeypatch):
    from tinygrad import Device

    card.computes = False
    monkeypatch.setattr("shardctl.worker.engines.tinygrad.engine._self_test", lambda _: None)
    monkeypatch.setattr(Device[DEVICE].compiler, "compile_cached", lambda _: b"never run")


@pytest.fixture
def shard(request, card, counting, tmp_path, monkeypatch):
    """Its weights are holes in a file, which are given room on the card and are never read."""
    from shardctl.worker.engines.tinygrad import language, memory, weights

    def write_holes(path, shape):
        header = random_checkpoint._header(shape)
        path.write_bytes(header)
        os.truncate(path, len(header) + random_checkpoint.checkpoint_bytes(shape))

    monkeypatch.setattr(random_checkpoint, "_write_weights", write_holes)
    monkeypatch.setattr("shardctl.shared.checkpoint.folder.content_hash", lambda *_: "0" * 16)
    monkeypatch.setattr(weights.ConvertedWeights, "has", lambda *_: True)
    monkeypatch.setattr(weights.ConvertedWeights, "map", lambda _, __, size: np.zeros(size, np.uint8))
    monkeypatch.setattr(weights, "_upload", lambda words, device: memory.allocate(device, language.WORD, len(words)))
    monkeypatch.setattr("shardctl.worker.sampling.rules.Pick.answer", lambda pick, _: pick)  # it is all zeros
    random_checkpoint.write_random_checkpoint(tmp_path, SHAPES[request.param], Path(TINY))
    before = card.used_bytes
    loaded = load(describe(tmp_path, "auto", context=8192, kv_tokens=16_384), engine="tinygrad", device=DEVICE)
    assert card.used_bytes - before <= loaded.spec.memory_bytes
    yield loaded
    loaded.close()


def extend(shard, counts, is_sampled=True):
    """`counts` has the tokens to add, by handle."""
    lengths = shard.lengths()
    spans = [Span(handle, lengths.get(handle, 0), count) for handle, count in counts.items()]
    ends = np.cumsum(list(counts.values()))
    tasks = [SampleTask(int(end) - 1, span.start + span.count, SAMPLING) for span, end in zip(spans, ends, strict=True)]
    return shard.step(StepInputs(spans, np.ones(ends[-1], np.int32), sample_tasks=tasks if is_sampled else ()))


@matrix("shard", SHAPES, indirect=True)
def test_a_decode_step_is_one_graph_and_two_small_copies(shard, card):
    for _ in range(31):
        extend(shard, {0: 256}, is_sampled=False)
    for handle in range(1, 32):
        extend(shard, {handle: 256 - handle % 2}, is_sampled=False)

    for streams in 1, 8, 32:
        for _ in range(3):  # many of the sequences begin a page in the first two
            card.counts.clear()
            assert len(extend(shard, dict.fromkeys(range(streams), 1)).samples) == streams
            counts = card.counts
            assert (counts["graphs"], counts["downloads"]) == (1, 1)
            assert 0 < counts["bytes_up"] < 4000
            assert 0 < counts["bytes_down"] < 4000
            assert 1 < counts["kernels"] // LAYERS <= 10  # the remainder is for the embedding, the head and the sampler
        assert counts["uploads"] == 1


def test_chunks_of_a_prompt_are_waited_for_and_pin_little_memory(card, counting):
    with closing(load(describe(TINY, "f16"), start=3, engine="tinygrad", device=DEVICE)) as last_stage:
        largest = np.zeros((256, last_stage.spec.model.architecture.hidden), np.float32)
        pinned = 0
        for rows in range(1, 257):
            card.counts.clear()
            last_stage.forward([Span(0, 0, rows)], largest[:rows], [])
            last_stage.free(0)
            assert card.counts["waits"] >= 1
            pinned += card.counts["bytes_pinned"]
    assert pinned < 3 * largest.nbytes
