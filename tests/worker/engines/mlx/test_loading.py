"""What a shard fetches and holds, and checkpoints that are bad."""

import shutil

import numpy as np
import pytest

from shardctl.shared.errors import ModelError
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.weights.checkpoint import Checkpoint
from tests.checkpoints import read_tensors, write_tensors
from tests.exhaustive import matrix
from tests.models import REFERENCE, TINY, describe
from tests.worker.engines.pipeline import Pipeline, load, some_tokens

GATE = "model.layers.2.mlp.gate_proj.weight"


@pytest.mark.parametrize(
    ("family", "start", "end", "ends"),
    [
        ("mixtral", 1, 3, ()),
        ("mixtral", 0, 1, ("model.embed_tokens.",)),
        ("mixtral", 3, 4, ("model.norm.", "lm_head.")),
        ("gemma3_text", 3, 4, ("model.norm.", "model.embed_tokens.")),
    ],
)
def test_a_shard_fetches_its_own_tensors_in_one_call(family, start, end, ends, monkeypatch):
    folder, calls, fetch = REFERENCE / "tiny" / family, [], Checkpoint.fetch
    monkeypatch.setattr(Checkpoint, "fetch", lambda self, names: calls.append(sorted(names)) or fetch(self, names))
    load(describe(folder, "auto"), start, end, "mlx").close()
    own = (*ends, *(f"model.layers.{layer}." for layer in range(start, end)))
    assert calls == [sorted(name for name in read_tensors(folder) if name.startswith(own))]


@matrix(
    ("folder", "dtype"),
    [
        ("tiny/llama", "f32"),
        ("tiny/mixtral", "bf16"),
        ("tiny/llama", "q4"),
        ("tiny/llama", "q8"),
        ("mlx/qwen2-4bit", "auto"),
    ],
)
def test_the_weights_take_what_the_broker_allows_and_are_given_back(folder, dtype, active_bytes):
    model = describe(REFERENCE / folder, dtype)
    before = active_bytes()
    shard = load(model, engine="mlx")
    assert active_bytes() - before == pytest.approx(ShardSpec(model, 0, 4).weight_bytes, rel=0.04)
    shard.close()
    assert active_bytes() - before < 1000


@pytest.mark.parametrize(("folder", "dtype"), [("tiny/mixtral", "q8"), ("mlx/qwen3_moe-4bit", "auto")])
def test_reading_in_many_runs_gives_the_same_weights(folder, dtype, monkeypatch):
    def logits():
        with Pipeline(describe(REFERENCE / folder, dtype), engine="mlx") as pipeline:
            return pipeline.feed(0, some_tokens(8))

    expected = logits()
    monkeypatch.setattr("shardctl.worker.engines.mlx.weights._WEIGHTS_AT_ONCE", 2500)
    np.testing.assert_array_equal(logits(), expected)


def ending_in(value):
    values = np.zeros(96 * 64, np.float32)
    values[-1] = value
    return "F32", [96, 64], values.tobytes()


@pytest.mark.parametrize(
    ("tensor", "complaint"),
    [
        (None, "has no tensor"),
        (("F32", [64, 96], bytes(4 * 96 * 64)), "has the shape"),
        (ending_in(np.nan), "not finite"),
        (ending_in(-1e6), "too large"),
    ],
    ids=["missing", "transposed", "nan", "huge"],
)
def test_a_bad_tensor_is_named_by_the_shard_that_needs_it(tensor, complaint, tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    write_tensors(folder, {name: t for name, t in (read_tensors(folder) | {GATE: tensor}).items() if t})
    load(describe(folder, "f16"), 0, 2, "mlx").close()
    with pytest.raises(ModelError, match=complaint) as caught:
        load(describe(folder, "f16"), 2, 4, "mlx")
    assert GATE in str(caught.value)
