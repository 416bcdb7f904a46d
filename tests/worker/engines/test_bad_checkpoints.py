"""No engine ends up with half a model."""

import shutil

import numpy as np
import pytest

from shardctl import ModelError
from tests.checkpoints import edit_json, read_tensors, write_tensors
from tests.exhaustive import exhaustive, matrix
from tests.models import REFERENCE, describe
from tests.worker.engines.pipeline import Pipeline, load, some_tokens

MODULE = "model.layers.2.mlp.up_proj"


def altered(tmp_path, original, edit):
    folder = shutil.copytree(REFERENCE / original, tmp_path / "model")
    tensors = read_tensors(folder)
    edit(tensors)
    write_tensors(folder, tensors)
    return folder


def transpose(tensors, name):
    dtype, shape, content = tensors[name]
    tensors[name] = dtype, shape[::-1], content


def spoil(tensors, name):
    dtype, shape, content = tensors[name]
    tensors[name] = dtype, shape, content[:-2] + b"\xff\x7f"


@pytest.mark.parametrize(("edit", "cause"), [(dict.pop, "no tensor"), (transpose, "shape"), (spoil, "not finite")])
@matrix(("original", "tensor"), [("tiny/llama", "weight"), ("mlx/llama-8bit", "scales")])
def test_a_bad_tensor_is_named(engine, tmp_path, original, tensor, edit, cause):
    model = describe(altered(tmp_path, original, lambda tensors: edit(tensors, f"{MODULE}.{tensor}")), "auto")
    with pytest.raises(ModelError, match=f"(?=.*{MODULE})(?=.*{cause})"):
        load(model, 2, 3, engine)


def test_a_config_of_another_size(engine, tmp_path):
    folder = shutil.copytree(REFERENCE / "mlx" / "llama-4bit", tmp_path / "model")
    edit_json(folder / "config.json", num_key_value_heads=4)
    with pytest.raises(ModelError, match=r"[kv]_proj.*shape"):
        load(describe(folder, "auto"), 1, 2, engine)


@exhaustive
@pytest.mark.parametrize("other", ["mlx/llama-8bit", "tiny/llama"])
def test_formats_may_differ_within_a_layer(engine, tmp_path, other):
    def mix(tensors):
        for name in [name for name in tensors if ".v_proj." in name]:
            del tensors[name]
        tensors |= {name: tensor for name, tensor in read_tensors(REFERENCE / other).items() if ".v_proj." in name}

    folder = altered(tmp_path, "mlx/llama-4bit", mix)
    with Pipeline(describe(folder, "auto"), engine=engine) as packed, Pipeline(describe(folder, "f32")) as expanded:
        np.testing.assert_allclose(packed.feed(0, some_tokens(8)), expanded.feed(0, some_tokens(8)), atol=0.3)
