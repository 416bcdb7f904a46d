"""Attention at the sizes of real heads, against NumPy, in both of its arrangements."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("tinygrad")

from shardctl.shared.models.blocks import Attention, LatentAttention
from shardctl.shared.models.rope import Rope
from shardctl.worker.engines.common.page_table import PAGE_TOKENS
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels import attention
from shardctl.worker.engines.tinygrad.kernels.spans import DeviceSpans, Visibility
from shardctl.worker.engines.tinygrad.memory import read, upload
from tests.exhaustive import matrix

ROPE = Rope(1e4)
BLOCKS = {
    "llama": Attention(heads=8, kv_heads=2, head_dim=128, rope=ROPE, scale=0.1),
    "sliding": Attention(heads=7, kv_heads=1, head_dim=64, rope=ROPE, scale=0.2, window=70, sinks=True),
    "wide": Attention(heads=2, kv_heads=2, head_dim=256, rope=ROPE, scale=0.1),
    "odd": Attention(heads=3, kv_heads=1, head_dim=80, rope=ROPE, scale=0.1),
    "latent": LatentAttention(heads=20, latent_dim=512, nope_dim=8, rope_dim=64, value_dim=8, rope=ROPE, scale=0.05),
    "small": Attention(heads=2, kv_heads=1, head_dim=16, rope=ROPE, scale=0.3, sinks=True),
}
SPANS = [(300, 1), (0, 1), (59, 9), (127, 2)]  # the start and the rows of each


def keys_and_values(block, tokens):
    """For each query head."""
    if isinstance(block, LatentAttention):
        return (each[:, None].repeat(block.heads, axis=1) for each in (tokens, tokens[:, : block.latent_dim]))
    return tokens.reshape(len(tokens), 2, block.kv_heads, -1).repeat(block.group, axis=2).swapaxes(0, 1)


def expected_row(block, query, tokens, sinks):
    keys, values = keys_and_values(block, tokens.astype(np.float64))
    weights = np.exp(np.einsum("hd,thd->ht", query, keys) * block.scale)
    total = weights.sum(axis=1) + (0 if sinks is None else np.exp(sinks))
    return (np.einsum("ht,thd->hd", weights, values) / total[:, None]).ravel()


def check(device, block, spans, capacity, tolerance):
    """The pages are shuffled, and all that no row sees is NaN."""
    random = np.random.default_rng(0)
    is_latent = isinstance(block, LatentAttention)
    key_dim = block.cached_dim if is_latent else block.head_dim
    width = key_dim if is_latent else 2 * block.kv_heads * key_dim
    longest = -(-max(map(sum, spans)) // PAGE_TOKENS)
    window = getattr(block, "window", None) or longest * PAGE_TOKENS
    sinks = random.standard_normal(block.heads) + 2 if getattr(block, "sinks", False) else None
    pages = random.permutation(len(spans) * longest).reshape(len(spans), longest)
    cache = np.full((pages.size, PAGE_TOKENS, width), np.nan, np.float16)
    queries = random.standard_normal((capacity, block.heads, key_dim))
    table, owners, positions, expected = [], [], [], []
    for number, (start, rows) in enumerate(spans):
        tokens = random.standard_normal((start + rows, width)).astype(np.float16)
        held = np.arange(max(start + 1 - window, 0), start + rows)
        cache[pages[number, held // PAGE_TOKENS], held % PAGE_TOKENS] = tokens[held]
        table.append(DeviceSpans.entry(first_row=len(owners), rows=rows, start=start, sequence=number, slot=0))
        for position in range(start, start + rows):
            visible = tokens[max(position + 1 - window, 0) : position + 1]
            expected.append(expected_row(block, queries[len(owners)], visible, sinks))
            owners.append(number)
            positions.append(position)

    def integers(values):
        return upload(device, k.INT, np.array(values))

    at = integers(positions)
    seen = Visibility(DeviceSpans(integers(table), integers(owners)), integers(pages), at, at, window)
    out = attention.attend(
        replace(upload(device, k.FLOAT, queries.reshape(capacity, -1)), count=integers([len(owners)])),
        upload(device, k.WORD, cache.view(np.uint32)),
        seen,
        block,
        None if sinks is None else upload(device, k.FLOAT, sinks),
    )
    np.testing.assert_allclose(read(out, len(owners)), expected, atol=tolerance)


@matrix("name", BLOCKS)
@pytest.mark.parametrize("device", ["CPU"], indirect=True)
def test_on_a_processor(device, name):
    check(device, BLOCKS[name], SPANS, 16, tolerance=1e-5)


@matrix(("name", "capacity"), [*((name, 128) for name in BLOCKS), ("sliding", 512), ("llama", 16)])
@pytest.mark.parametrize("device", ["CUDA"], indirect=True)
def test_on_tensor_cores(device, name, capacity):
    """The largest batch is not split into stretches, and those of the smallest are merged by a second kernel."""
    check(device, BLOCKS[name], SPANS, capacity, tolerance=3e-3)


@matrix("name", ["sliding", "odd"])
@pytest.mark.parametrize("device", ["CUDA"], indirect=True)
def test_on_a_gpu_without_tensor_cores(device, name, monkeypatch):
    monkeypatch.setattr(attention.tensor_cores, "fit", lambda _: False)
    check(device, BLOCKS[name], SPANS, 128, tolerance=1e-5)


@pytest.mark.parametrize("device", ["PYTHON"], indirect=True)
def test_tensor_cores_in_the_emulator(device):
    check(device, BLOCKS["small"], [(33, 2)], 2, tolerance=3e-3)
