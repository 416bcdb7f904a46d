"""Tensor parallelism gives what transformers does, and each rank holds only its slice."""

import json

import numpy as np
import pytest

from shardctl.shared.checkpoint.tensor_cache import TensorCache
from shardctl.shared.models.spec import ShardSpec
from tests.exhaustive import exhaustive, matrix
from tests.models import CHECKPOINTS, REFERENCE, SMOL, TOLERANCE, describe, smol_cases, tiny_case
from tests.worker.engines.pipeline import Pipeline, follow, some_tokens

# Their experts are a single group of columns wide, or they have per-layer embeddings.
UNSLICEABLE = ("qwen3_moe", "glm4_moe", "deepseek_v3", "gemma4_text")


@matrix("cuts", [(), (1, 3)], ids=str)
@pytest.mark.parametrize("family", [name for name in CHECKPOINTS if name not in UNSLICEABLE])
def test_two_ranks_of_each_family(family, cuts):
    with Pipeline(describe(REFERENCE / "tiny" / family, "f32"), cuts, ranks=2) as pipeline:
        assert np.max(follow(pipeline, tiny_case(family))) < TOLERANCE


@exhaustive
@pytest.mark.parametrize("name", ["llama-4bit", "phi3-8bit", "mixtral-8bit"])
def test_slices_of_mlx_checkpoints(name):
    folder = REFERENCE / "mlx" / name
    with Pipeline(describe(folder, "auto"), ranks=2) as pipeline:
        assert np.max(follow(pipeline, json.loads((folder / "expected.json").read_text()))) < 0.3


@exhaustive
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_real_model_with_three_key_value_heads(ranks):
    model = describe(SMOL, "bf16", 2048, 2048)
    with Pipeline(model, ranks=ranks) as pipeline:
        assert np.max(follow(pipeline, *smol_cases())) < TOLERANCE
    held = [TensorCache(model.source).folder.glob(f"bf16-rank-{rank}-of-{ranks}/*.bin") for rank in range(ranks)]
    sizes = [sum(file.stat().st_size for file in files) for files in held]
    assert sizes == pytest.approx(
        [ShardSpec(model, 0, 30, rank, ranks).weight_bytes for rank in range(ranks)], rel=0.01
    )
    assert sum(sizes) == pytest.approx(ShardSpec(model, 0, 30).weight_bytes, rel=0.01)


@exhaustive
def test_with_the_same_ranks_chunks_and_threads_change_no_bit():
    model, tokens = describe(REFERENCE / "tiny" / "mixtral", "q8"), some_tokens(50)
    with Pipeline(model, ranks=2) as one, Pipeline(model, (2,), ranks=2, threads=2) as other:
        np.testing.assert_array_equal(one.feed(0, tokens, chunk=1), other.feed(0, tokens, chunk=23))
