"""What the engines' common tests of training cannot see: formats, 16-bit products, the head's blocks, and memory."""

import numpy as np
import pytest
from msgspec.structs import replace

from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.training import training_bytes
from shardctl.shared.protocol.steps import Span
from tests.exhaustive import matrix
from tests.models import REFERENCE, TINY, describe
from tests.reference.training_case import examples
from tests.worker.engines.test_adapters import mixed_gguf
from tests.worker.engines.training import TRAINING_SPEC, TrainingPipeline, packed, relative_error

EXAMPLES = examples()


def trained(model):
    with TrainingPipeline(model, (2,), ["mlx"]) as pipeline:
        return pipeline.train(EXAMPLES), pipeline.gradients


def assert_close(found, expected, tolerance):
    assert found[0] == pytest.approx(expected[0], rel=tolerance)
    assert max(relative_error(found[1][name], gradient) for name, gradient in expected[1].items()) < tolerance


@matrix("name", ["gguf", "llama-4bit", "gemma3_text-4bit", "phi3-8bit"], quick=["gguf", "llama-4bit"])
def test_a_quantised_base_gives_the_gradients_of_its_floats(name, tmp_path):
    base = mixed_gguf(tmp_path) if name == "gguf" else REFERENCE / "mlx" / name
    assert_close(trained(describe(base, "auto")), trained(describe(base, "f32")), 1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f16", 0.01), ("bf16", 0.08)])
def test_products_in_16_bits_are_near_those_in_float32(dtype, tolerance):
    assert_close(trained(describe(TINY, dtype)), trained(describe(TINY, "f32")), tolerance)


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_gradients_far_outside_the_range_of_float16_lose_nothing(scale):
    with TrainingPipeline(describe(TINY, "f16"), (1, 3), ["mlx"]) as pipeline:
        batch = packed(EXAMPLES[:2])
        hidden, gradient = np.random.default_rng(0).standard_normal((2, len(batch.tokens), 64), np.float32)
        stage = pipeline.stages[1]
        plain, scaled = (stage.backward(stage.forward(batch, hidden, True).tape, gradient * s) for s in (1, scale))
    assert relative_error(scaled / scale, plain) < 1e-6


@pytest.mark.parametrize("base", ["tiny/gemma4_text", "mlx/llama-4bit"])
def test_the_head_in_blocks_changes_nothing(base, monkeypatch):
    model = describe(REFERENCE / base, "f32" if "tiny" in base else "auto")
    with TrainingPipeline(model, (), ["mlx"]) as whole, TrainingPipeline(model, (), ["mlx"]) as in_blocks:
        expected = whole.train(EXAMPLES[:2]), whole.gradients
        monkeypatch.setattr("shardctl.worker.engines.mlx.training.loss._BLOCK_TOKENS", 100)
        assert_close((in_blocks.train(EXAMPLES[:2]), in_blocks.gradients), expected, 1e-4)


def test_steps_within_a_pass_and_the_pass_leave_each_other_alone():
    model, logits = describe(TINY, "f32"), []

    def step():
        logits.append(pipeline.shards[0].forward([Span(0, len(logits), 1)], np.int32([len(logits)]), [0]))

    with TrainingPipeline(model, (), ["mlx"], pause=step) as pipeline:
        assert_close((pipeline.train(EXAMPLES), pipeline.gradients), trained(model), 1e-6)
        count = len(logits)
        undisturbed = pipeline.shards[0].forward([Span(1, 0, count)], np.arange(count, dtype=np.int32), range(count))
    np.testing.assert_allclose(np.concatenate(logits), undisturbed, atol=0.01)


def peak_bytes(model, lengths, active_bytes):
    """Of a pass forward and back, which must keep nothing."""
    import mlx.core as mx

    with TrainingPipeline(model, (), ["mlx"], replace(TRAINING_SPEC, micro_batch_tokens=sum(lengths))) as pipeline:
        before = active_bytes()
        mx.reset_peak_memory()
        pipeline.train([(np.arange(length, dtype=np.int32) % 256,) * 2 for length in lengths])
        assert active_bytes() <= before
        return mx.get_peak_memory() - before


@matrix(
    ("base", "dtype", "lengths"),
    [(TINY, "f32", [256]), (TINY, "bf16", [8] * 32), (REFERENCE / "tiny" / "gemma4_text", "q8", [256])],
    ids=["long", "short", "shared"],
)
def test_a_pass_stays_within_the_plan(base, dtype, lengths, active_bytes):
    """Within the part that grows with the tokens, since the rest would hide any tiny model."""
    model = describe(base, dtype)
    spec = ShardSpec(model, 0, model.architecture.layer_count)
    least, planned = (training_bytes(spec, replace(TRAINING_SPEC, micro_batch_tokens=n), 1) for n in (1, sum(lengths)))
    assert peak_bytes(model, lengths, active_bytes) <= planned - least


def test_the_scores_of_a_long_example_never_exist_at_once(active_bytes):
    model = replace(describe(TINY, "f32"), context=512)
    assert peak_bytes(model, [512], active_bytes) < 2.5 * peak_bytes(model, [32] * 16, active_bytes)
