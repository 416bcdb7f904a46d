"""ggml's types stay packed: their kernels against the `gguf` package, and a model that mixes them in its stacks."""

import math

import numpy as np
import pytest

from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
from shardctl.shared.checkpoint.encodings.ggml_blocks import BLOCK_TYPES
from shardctl.shared.checkpoint.tensor_cache import TensorCache
from tests.exhaustive import exhaustive, matrix
from tests.ggml import QUICK_TYPES, dequantised, random_blocks, with_extreme_levels
from tests.gguf_files import write_gguf
from tests.models import describe
from tests.worker.engines.cpu.phases import embedded, product, repacked, rounded_to_8_bits
from tests.worker.engines.pipeline import Pipeline, some_tokens

SIZES = {"block_count": 2, "embedding_length": 256, "feed_forward_length": 256, "rope.dimension_count": 64}
SIZES |= {"attention.key_length": 64, "attention.value_length": 64}
# Each matrix of a layer: its shape, and its type in each of the two.
MATRICES = {
    "attn_q": ((256, 256), "Q4_K", "Q4_K"),
    "attn_k": ((128, 256), "Q4_K", "Q6_K"),
    "attn_v": ((128, 256), "Q6_K", "Q4_K"),
    "attn_output": ((256, 256), "Q4_K", "Q4_K"),
    "ffn_gate_exps": ((4, 256, 256), "Q4_K", "Q6_K"),
    "ffn_up_exps": ((4, 256, 256), "Q4_K", "Q4_K"),
    "ffn_down_exps": ((4, 256, 256), "Q6_K", "Q4_K"),
}
TOKENS = some_tokens(40)


def check_kernels(name, columns):
    blocks = with_extreme_levels(name, random_blocks(name, 75, 768))
    format = PackedGgml(name).for_columns(columns)
    weights = dequantised(name, blocks)[:, columns]
    touched = blocks[:, columns.start // format.block_columns * format.block_bytes :]
    panels = repacked((touched,), format, len(columns))
    np.testing.assert_array_equal(embedded(panels, range(75)), weights)

    inputs = np.random.default_rng(0).standard_t(3, (19, len(columns))).astype(np.float32)
    inputs[:3] = np.float32([[1], [-1], [0]])
    found = product(panels, inputs)
    expected = rounded_to_8_bits(inputs, 134 if name.startswith("IQ4") else None) @ weights.T
    np.testing.assert_allclose(found[:, :75], expected, rtol=1e-5, atol=1e-4)
    for rows in (1, 3, 9):
        np.testing.assert_array_equal(product(panels, inputs[-rows:]), found[-rows:])


@matrix("name", BLOCK_TYPES, quick=QUICK_TYPES)
def test_products_and_embeddings(name):
    check_kernels(name, range(768))


@exhaustive
@pytest.mark.parametrize(
    ("name", "columns"), [("Q4_K", range(352, 544)), ("Q6_K", range(128, 640)), ("IQ4_XS", range(64))], ids=str
)
def test_columns_that_cut_blocks(name, columns):
    check_kernels(name, columns)


@pytest.fixture(scope="module")
def mixed_file(tmp_path_factory):
    """Mixtral, wide enough for blocks of 256."""
    random = np.random.default_rng(0)

    def blocks(name, shape):
        rows = random_blocks(name, math.prod(shape[:-1]), shape[-1], seed=random.integers(1000), largest=0.15)
        return name, rows.reshape(*shape[:-1], -1)

    def floats(*shape):
        return random.normal(size=shape).astype(np.float32)

    tensors = {"token_embd": blocks("Q4_K", (288, 256)), "output": blocks("Q6_K", (288, 256))}
    tensors["output_norm"] = floats(256)
    for layer in range(4):
        own = {role: blocks(types[layer % 2], shape) for role, (shape, *types) in MATRICES.items()}
        own |= {"attn_norm": floats(256), "ffn_norm": floats(256), "ffn_gate_inp": floats(4, 256)}
        tensors |= {f"blk.{layer}.{role}": values if layer < 2 else None for role, values in own.items()}
    metadata = {f"llama.{key}": value for key, value in SIZES.items()}
    named = {f"{name}.weight": values for name, values in tensors.items()}
    return write_gguf(tmp_path_factory.mktemp("mixed") / "model.gguf", "mixtral", metadata, named)


def logits(file, dtype="auto", chunk=64, **options):
    with Pipeline(describe(file, dtype), **options) as pipeline:
        return pipeline.feed(0, TOKENS, chunk)


def typical_error(found, exact):
    """Rounded inputs may send a few tokens to other experts."""
    return np.median(np.linalg.norm(found - exact, axis=1) / np.linalg.norm(exact, axis=1))


@matrix("ranks", [1, 2])
def test_mixed_stacks_give_what_their_decoded_weights_do(mixed_file, ranks):
    assert 0 < typical_error(logits(mixed_file, ranks=ranks), logits(mixed_file, "f32")) < 0.04


def test_cuts_chunks_and_threads_change_no_bit(mixed_file):
    np.testing.assert_array_equal(logits(mixed_file, chunk=1), logits(mixed_file, chunk=23, cuts=(1,), threads=2))


@matrix(("ranks", "share"), [(1, 1), (2, 1.045)])
def test_the_weights_take_little_more_than_in_the_file(mixed_file, ranks, share):
    """Two ranks each have the norms and the routers, and the scales of the blocks that they cut in half."""
    logits(mixed_file, ranks=ranks)
    model = describe(mixed_file, "auto")
    variant = model.dtype if ranks == 1 else f"{model.dtype}-rank-*"
    held = sum(file.stat().st_size for file in TensorCache(model.source).folder.glob(f"{variant}/*.bin"))
    assert held == pytest.approx(share * mixed_file.stat().st_size, rel=0.02)
