"""Checkpoints as mlx-lm's converter leaves them, with other names, layouts and gains than transformers has."""

import json
import shutil

import numpy as np
import pytest

from tests.checkpoints import edit_json
from tests.exhaustive import matrix
from tests.models import REFERENCE, TOLERANCE, describe, tiny_case
from tests.worker.engines.pipeline import Pipeline, follow, some_tokens

mx = pytest.importorskip("mlx.core", exc_type=ImportError)

# Settings that publishers spell out, and that mlx-lm reads in no other spelling.
SPELLINGS = {
    "qwen3_5_moe_text": {"full_attention_interval": 2},
    "gemma4_text": {"global_head_dim": 32},
    "gemma4_experts": {"global_head_dim": 32, "num_global_key_value_heads": 2},
    "gpt_oss": {},
    "glm4_moe": {"partial_rotary_factor": 0.5, "rope_theta": 1e4, "rope_scaling": None},
    "deepseek_v3": {},
}


def as_published(family, folder):
    shutil.copytree(REFERENCE / "tiny" / family, folder)
    edit_json(folder / "config.json", **SPELLINGS[family])
    weights = {name: value.astype(mx.float32) for name, value in mx.load(str(folder / "model.safetensors")).items()}
    if family == "gpt_oss":  # its experts are published by outputs and inputs
        for name in [name for name in weights if name.endswith("_proj")]:
            weights[f"{name}.weight"] = weights.pop(name).swapaxes(1, 2)
    if family == "qwen3_5_moe_text":
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe", "text_config": config}))
        for experts in (f"model.layers.{layer}.mlp.experts" for layer in range(4)):
            gate, up, down = (
                mx.stack([weights.pop(f"{experts}.{expert}.{part}_proj.weight") for expert in range(4)])
                for part in ("gate", "up", "down")
            )
            weights |= {f"{experts}.gate_up_proj": mx.concatenate([gate, up], axis=1), f"{experts}.down_proj": down}
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder


def convert(source, target, **options):
    import mlx_lm

    mlx_lm.convert(str(source), str(target), dtype="float32", **options)
    return target


def experts_in_mxfp4(path, module):
    """As mlx-community's gpt-oss has them."""
    if "switch_" in path or ".experts." in path:
        return {"mode": "mxfp4", "bits": 4, "group_size": 32}
    return {"mode": "affine", "bits": 8, "group_size": 32}


@matrix("family", SPELLINGS)
def test_in_floats_they_give_what_transformers_does(family, tmp_path):
    folder = convert(as_published(family, tmp_path / "published"), tmp_path / "converted")
    with Pipeline(describe(folder, "auto"), engine="mlx") as pipeline:
        assert np.max(follow(pipeline, tiny_case(family))) < TOLERANCE


@matrix("family", ["gpt_oss", "qwen3_5_moe_text", "gemma4_text", "deepseek_v3"])
def test_quantised_they_give_what_mlx_expands_them_to(family, tmp_path):
    published = as_published(family, tmp_path / "published")
    packed = convert(published, tmp_path / "packed", quantize=True, q_mode="mxfp4", quant_predicate=experts_in_mxfp4)
    expanded = convert(packed, tmp_path / "expanded", dequantize=True)
    assert ("MXFP4" in describe(packed, "auto").kept_encodings) == (family != "gemma4_text")
    logits = []
    for folder, dtype in ((expanded, "f32"), (packed, "f32"), (packed, "auto")):
        with Pipeline(describe(folder, dtype), engine="mlx") as pipeline:
            logits.append(pipeline.feed(0, some_tokens(12)))
    np.testing.assert_allclose(logits[1:], [logits[0]] * 2, atol=0.02)
