"""What the references do not reach: recomputing, other formats and shapes, serving within a pass, and memory."""

import shutil

import gguf
import numpy as np
import pytest
from msgspec.structs import replace

from shardctl import InvalidRequestError
from shardctl.shared.models import training as planning
from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines.cpu.training import workspace
from tests.checkpoints import edit_json, read_tensors, write_tensors
from tests.exhaustive import matrix
from tests.gguf_files import float_tensors, write_gguf
from tests.models import REFERENCE, TINY, describe
from tests.worker.engines.pipeline import some_tokens
from tests.worker.engines.test_training import EXAMPLES, MICRO_BATCHES, check, tiny
from tests.worker.engines.training import TRAINING_SPEC, TrainingPipeline, relative_error


@pytest.fixture(params=[0, 5_000_000, 10**9], ids=["none kept", "some kept", "all kept"])
def kept_bytes(request, monkeypatch):
    monkeypatch.setattr(planning, "_KEPT_BYTES", request.param)


def test_recomputed_layers_on_several_threads(kept_bytes):
    with TrainingPipeline(tiny("gemma4_text"), (2,), threads=3) as pipeline:
        check("gemma4_text", pipeline.train(*MICRO_BATCHES), pipeline.gradients)


@matrix("family", ["llama", "gemma4_text", "phi3"])
def test_a_gguf_file_trains_the_adapter_of_its_checkpoint(family, tmp_path):
    """Llama's queries and keys are stored in another order there."""
    with TrainingPipeline(describe(write_gguf(tmp_path / "model.gguf", family), "f32"), (1,)) as pipeline:
        check(family, pipeline.train(EXAMPLES), pipeline.gradients)


def test_a_stack_of_several_formats_gives_what_its_decoded_weights_do(tmp_path):
    types = gguf.GGMLQuantizationType
    file = write_gguf(tmp_path / "model.gguf", quantisation=lambda name: types.F32 if "attn_k" in name else types.Q4_0)
    with TrainingPipeline(describe(file, "auto")) as stored, TrainingPipeline(describe(file, "f32")) as decoded:
        assert stored.train(EXAMPLES) == pytest.approx(decoded.train(EXAMPLES), rel=1e-5)
        assert max(relative_error(stored.gradients[name], each) for name, each in decoded.gradients.items()) < 1e-3


def odd_gemma(folder):
    """Its full layers have keys for values, and its vocabulary and its layers' embeddings end within a group."""
    shutil.copytree(REFERENCE / "tiny" / "gemma4_text", folder)
    sizes = {"vocab_size": 283, "vocab_size_per_layer_input": 283, "hidden_size_per_layer_input": 16}
    edit_json(folder / "config.json", attention_k_eq_v=True, **sizes)
    parts = {
        "embed_tokens.": np.s_[:283],
        "embed_tokens_per_layer.": np.s_[:283, :96],
        "per_layer_model_projection.": np.s_[:96],
        "per_layer_projection_norm.": np.s_[:16],
        "per_layer_input_gate.": np.s_[:16],
        "per_layer_projection.": np.s_[:, :16],
    }
    tensors = read_tensors(folder)
    for name, values in float_tensors(folder).items():
        for part in (values[index] for key, index in parts.items() if key in name):
            tensors[name] = "F32", part.shape, part.tobytes()
    del tensors["model.layers.2.self_attn.v_proj.weight"]
    write_tensors(folder, tensors)
    return describe(folder, "f32")


def test_odd_shapes_follow_the_slope_of_the_loss(tmp_path):
    tokens = np.array(some_tokens(151), np.int32)
    examples = [(tokens[:-1], tokens[1:])]  # more targets than the head takes at once
    with TrainingPipeline(odd_gemma(tmp_path / "gemma")) as pipeline:
        pipeline.train(examples)
        for module in ("2.self_attn.k_proj", "3.per_layer_input_gate", "3.per_layer_projection"):
            for letter in "AB":
                name = f"base_model.model.model.layers.{module}.lora_{letter}.weight"
                slope = np.linalg.norm(pipeline.gradients[name])
                losses = []
                for distance in (0.001, -0.002):
                    pipeline.values[name] += distance * pipeline.gradients[name] / slope
                    losses.append(pipeline.forward(examples, is_training=False)[0])
                pipeline.values[name] += 0.001 * pipeline.gradients[name] / slope
                assert (losses[0] - losses[1]) / 0.002 == pytest.approx(slope, rel=0.02)


def test_the_loss_of_odd_shapes_is_that_of_serving(tmp_path):
    tokens = np.array(some_tokens(151), np.int32)
    with TrainingPipeline(odd_gemma(tmp_path / "gemma")) as pipeline:
        for values in pipeline.values.values():
            values.fill(0)
        logits = np.concatenate(
            [
                pipeline.shards[0].forward([Span(0, at, 50)], tokens[at : at + 50], range(50)).copy()
                for at in (0, 50, 100)
            ]
        )
        served = np.log(np.exp(logits).sum(axis=1)) - logits[range(150), tokens[1:]]
        assert pipeline.forward([(tokens[:-1], tokens[1:])])[0] == pytest.approx(served.sum(), rel=1e-3)


def test_serving_within_a_pass_disturbs_neither():
    prompt = np.array(some_tokens(20), np.int32)
    shards, answers = [], []

    def serve():
        for shard in shards:
            answers.append(shard.forward([Span(0, 0, 20)], prompt, [19]).copy())
            shard.free(0)

    with TrainingPipeline(describe(TINY, "f32"), pause=serve, threads=2) as pipeline:
        shards += pipeline.shards
        serve()
        check("llama", pipeline.train(EXAMPLES), pipeline.gradients)
    assert len(answers) > 8
    assert all(np.array_equal(answer, answers[0]) for answer in answers)


def test_a_weight_that_is_not_finite_shows_in_the_loss():
    with TrainingPipeline(describe(TINY, "f32")) as pipeline:
        pipeline.values["base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"][0, 0] = np.nan
        assert np.isnan(pipeline.train(EXAMPLES))


def test_a_micro_batch_beyond_the_buffers_is_refused():
    training = replace(TRAINING_SPEC, micro_batch_tokens=100)
    refusal = pytest.raises(InvalidRequestError, match="from 1 to 100 tokens")
    with TrainingPipeline(describe(TINY, "f32"), training=training) as pipeline, refusal:
        pipeline.forward(EXAMPLES)


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
@pytest.mark.parametrize("in_flight", [1, 3])
def test_the_buffers_stay_within_the_plan(family, in_flight, kept_bytes, monkeypatch):
    sizes = []
    allocate = workspace.allocate
    monkeypatch.setattr(workspace, "allocate", lambda *shape: sizes.append(np.prod(shape[1:])) or allocate(*shape))
    monkeypatch.setattr(planning, "_ATTENTION_SCRATCH", 0)  # which would hide all the rest in a tiny model
    with TrainingPipeline(tiny(family), (2,)) as pipeline:
        for _ in range(2):
            pipeline.train(*[EXAMPLES] * in_flight)
        first, last = (shard.spec for shard in pipeline.shards)
    planned = planning._cpu_floats(first, TRAINING_SPEC, in_flight) + planning._cpu_floats(last, TRAINING_SPEC, 1)
    assert 0 < sum(sizes) < planned
