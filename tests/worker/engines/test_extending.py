"""The contracts hold for what no family or encoding of today's needs. docs/extending.md relies on these."""

import shutil
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from shardctl.shared.checkpoint.encodings import encodings
from shardctl.shared.checkpoint.encodings.base import Encoding
from shardctl.shared.checkpoint.encodings.floats import read_floats
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.steps import Span
from shardctl.worker.core.shard import StepInputs
from shardctl.worker.engines import support_of
from shardctl.worker.engines.common.page_table import PageTable
from shardctl.worker.engines.common.shard import BaseShard
from tests.checkpoints import edit_json, read_tensors, write_tensors
from tests.engines import need
from tests.exhaustive import matrix
from tests.models import REFERENCE, TINY, describe, with_layers
from tests.worker.engines.pipeline import Pipeline, load, some_tokens


@matrix("engine", ["cpu", "mlx", "tinygrad"])
def test_layers_of_one_shard_may_differ_in_kind_and_size(engine, tmp_path):
    """Two dense layers with heads of 32, and then two of experts with heads of 16."""
    dense, sparse = (REFERENCE / "tiny" / family for family in ("qwen3", "qwen3_moe"))
    front = ("model.embed_tokens.", "model.layers.0.", "model.layers.1.")
    tensors = {name: tensor for name, tensor in read_tensors(dense).items() if name.startswith(front)}
    tensors |= {name: tensor for name, tensor in read_tensors(sparse).items() if not name.startswith(front)}
    folder = shutil.copytree(sparse, tmp_path / "model")
    write_tensors(folder, tensors)
    dense, sparse = describe(dense, "f32"), describe(sparse, "f32")
    joined = with_layers(describe(folder, "f32"), dense.architecture.layers[:2] + sparse.architecture.layers[2:])

    tokens = some_tokens(40)
    first, second = load(dense, 0, 2), load(sparse, 2, 4)
    hidden = first.forward([Span(0, 0, 40)], np.int32(tokens), [])
    expected = second.forward([Span(0, 0, 40)], hidden, range(40))
    with Pipeline(joined, engine=need(engine)) as pipeline:
        np.testing.assert_allclose(pipeline.feed(0, tokens, 7), expected, atol=0 if engine == "cpu" else 0.02)
    assert joined.runs_on(support_of(engine))
    halves = ShardSpec(dense, 0, 2), ShardSpec(sparse, 2, 4)
    assert ShardSpec(joined, 0, 4).weight_bytes == sum(half.weight_bytes for half in halves)
    assert ShardSpec(joined, 0, 4).kv_bytes == sum(half.kv_bytes for half in halves)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_scale_of_the_residual_with_and_without_output_norms(family):
    """RMS norms cancel a scale of the whole hidden state, when they have no epsilon."""
    model = describe(REFERENCE / "tiny" / family, "f32")
    plain = model.architecture
    model = with_layers(model, plain.layers, norm_eps=0.0)
    halved = [replace(layer, residual_scale=0.5) for layer in plain.layers]
    scaled = with_layers(model, halved, embedding_scale=plain.embedding_scale / 2)
    with Pipeline(model) as first, Pipeline(scaled) as second:
        np.testing.assert_allclose(second.feed(0, some_tokens(20)), first.feed(0, some_tokens(20)), atol=0.01)


def test_an_engine_that_takes_no_pictures_need_not_know_of_them():
    class Doubling(BaseShard):
        def _compute(self, loaded, spans, inputs, logit_rows, tokens):
            return 2 * inputs

        def _release(self):
            pass

    spec = ShardSpec(describe(TINY, "f32"), 1, 2)
    shard = Doubling(spec, SimpleNamespace(cache=PageTable(spec, copy_page=print, copy_slot=print)))
    outputs = shard.step(StepInputs([Span(0, 0, 1)], np.int32([7]), np.ones((1, 64), np.float32)))
    assert outputs.hidden.tolist() == [[2] * 64]


@dataclass(frozen=True)
class Int8(Encoding):
    """A signed byte for each weight, and a scale for each row."""

    columns: int

    stored_types = ("I8",)
    quant_method = "int8"
    default_format = "bf16"

    @classmethod
    def announced(cls, stored_type, quantisation):
        return cls(4096)

    @classmethod
    def of_tensor(cls, name, shape, find):
        return cls(shape[-1]) if find(name).shape == shape else None

    @property
    def block_columns(self):
        return self.columns

    @property
    def block_bytes(self):
        return self.columns + 4

    def tensor_names(self, name):
        return name, f"{name}_scale"

    def decode(self, tensors, start, end):
        levels, scales = tensors
        return levels.row_bytes(start, end).view(np.int8) * read_floats(scales, start, end)


def test_an_encoding_without_kernels_runs_on_every_engine(engine, tmp_path, monkeypatch):
    monkeypatch.setitem(encodings(), ("int8", "I8"), Int8)
    random, encoded, decoded = np.random.default_rng(0), read_tensors(TINY), read_tensors(TINY)
    for name, (_, shape, _) in read_tensors(TINY).items():
        if name.endswith("_proj.weight"):
            levels = random.integers(-128, 128, shape, np.int8)
            scales = np.float32(2.0) ** -random.integers(9, 12, shape[0]).astype(np.float32)
            encoded |= {
                name: ("I8", shape, levels.tobytes()),
                f"{name}_scale": ("F32", (shape[0], 1), scales.tobytes()),
            }
            decoded[name] = "F32", shape, (levels * scales[:, None]).tobytes()
    folders = [shutil.copytree(TINY, tmp_path / name) for name in ("encoded", "decoded")]
    write_tensors(folders[0], encoded)
    write_tensors(folders[1], decoded)
    edit_json(folders[0] / "config.json", quantization_config={"quant_method": "int8"})

    model = describe(folders[0], "auto")
    assert model.dtype == "bf16" and model.runs_on(support_of(engine))
    with Pipeline(model, engine=engine) as own, Pipeline(describe(folders[1], "bf16"), engine=engine) as plain:
        np.testing.assert_array_equal(own.feed(0, some_tokens(8)), plain.feed(0, some_tokens(8)))
