"""Write what transformers makes of the tiny checkpoints under other configs, and after mlx-lm's converter.

Needs torch and mlx-lm. Usage: python make_variants.py
"""

import json
import re
import shutil
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx_lm
import torch
from make_references import SHAPE, greedy, write_tiny
from transformers import AutoModelForCausalLM

HERE = Path(__file__).parent
LONGROPE = dict(
    short_factor=[1 + i / 8 for i in range(6)], long_factor=[1.0 + 3 * i for i in range(6)], type="longrope"
)
PHI4 = dict(rope_parameters=None, rope_theta=1e4, partial_rotary_factor=0.75, rope_scaling=LONGROPE)
LLAMA3 = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
YARN = dict(type="yarn", factor=4.0, original_max_position_embeddings=64)

# A tiny checkpoint, changes to its config (None removes a key), and the context to serve it with.
VARIANTS = {
    "llama-2": ("llama", dict(rope_parameters=None, head_dim=None, dtype=None, torch_dtype="bfloat16"), 256),
    "llama-old-spelling": (
        "llama", dict(rope_parameters=None, rope_theta=5e5, rope_scaling=LLAMA3 | dict(rope_type="llama3")), 256,
    ),
    "llama-linear": ("llama", dict(rope_parameters=None, rope_scaling=dict(type="linear", factor=4.0)), 256),
    "mistral-no-window": ("mistral", dict(sliding_window=4096, rope_parameters=None, rope_theta=1e6), 256),
    "qwen2-yarn": (
        "qwen2",
        dict(rope_parameters=None, rope_theta=1e3, rope_scaling=YARN),
        256,
    ),
    "qwen2-windows": (
        "qwen2", dict(use_sliding_window=True, sliding_window=9, max_window_layers=2, layer_types=None), 256,
    ),
    "phi3-short": ("phi3", PHI4 | dict(original_max_position_embeddings=128), 128),
    "phi3-long": ("phi3", PHI4 | dict(original_max_position_embeddings=32), 256),
    "phi3-window": ("phi3", dict(sliding_window=20), 256),
    "gemma3-old-spelling": (
        "gemma3_text",
        dict(
            rope_parameters=None, layer_types=None, _sliding_window_pattern=None, sliding_window_pattern=3,
            rope_theta=1e5, rope_local_base_freq=1e3, rope_scaling=dict(rope_type="linear", factor=8.0),
            query_pre_attn_scalar=24,
        ),
        256,
    ),
    "qwen3_moe-unnormalised": ("qwen3_moe", dict(norm_topk_prob=False, num_local_experts=None, num_experts=4), 256),
}  # fmt: skip

# Family, bits and group. With groups of 64, the converter leaves a matrix of 96 columns in floats.
CONVERSIONS = [("llama", 4, 64), ("llama", 8, 32), ("qwen2", 4, 32), ("phi3", 8, 64), ("gemma3_text", 4, 32)]
CONVERSIONS += [("mixtral", 8, 32), ("qwen3_moe", 4, 32)]
MIXTRAL_NAMES = dict(gate_proj="w1", down_proj="w2", up_proj="w3")


def expected_of(folder, family):
    prompt = json.loads((HERE / "tiny" / family / "expected.json").read_text())["prompt_ids"]
    return greedy(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), prompt, 16)


def altered_copy(family, changes, folder):
    shutil.copytree(HERE / "tiny" / family, folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not None or key not in changes}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def expanded(weights, shapes_from):
    """MLX's weights in float32, under the names that transformers has for them."""
    floats = {}
    for name, value in weights.items():
        module = name.removesuffix(".weight")
        if name.endswith((".scales", ".biases")):
            continue
        stacked = re.fullmatch(r"(.*)\.switch_mlp\.(\w+)", module)
        names = [name]
        if stacked:
            own = MIXTRAL_NAMES[stacked[2]] if "block_sparse_moe" in name else stacked[2]
            names = [f"{stacked[1]}.experts.{expert}.{own}.weight" for expert in range(len(value))]
        if f"{module}.scales" in weights:
            scales, biases = (weights[f"{module}.{part}"].astype(mx.float32) for part in ("scales", "biases"))
            columns = shapes_from[names[0]].shape[-1]
            value = mx.dequantize(value, scales, biases, columns // scales.shape[-1], value.shape[-1] * 32 // columns)
        floats |= dict(zip(names, value.astype(mx.float32) if stacked else [value.astype(mx.float32)], strict=True))
    return floats


def write_conversion(family, bits, group, scratch):
    name = f"{family}-{bits}bit"
    target, source = HERE / "mlx" / name, HERE / "tiny" / family
    shutil.rmtree(target, ignore_errors=True)
    # mlx-lm needs the older spellings to build some of the models, though the weights do not depend on them.
    config = json.loads((source / "config.json").read_text())
    older = dict(rope_theta=1e4, num_experts=config.get("num_local_experts"))
    mlx_lm.convert(str(altered_copy(family, older, scratch / name)), str(target), True, group, bits)
    (target / "README.md").unlink(missing_ok=True)
    converted = json.loads((target / "config.json").read_text())
    config |= {key: converted[key] for key in ("quantization", "quantization_config")}
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    plain = altered_copy(family, {}, scratch / f"{name}-floats")
    floats = expanded(mx.load(str(target / "model.safetensors")), mx.load(str(source / "model.safetensors")))
    mx.save_safetensors(str(plain / "model.safetensors"), floats, {"format": "pt"})
    (target / "expected.json").write_text(json.dumps(expected_of(plain, family)))


if __name__ == "__main__":
    write_tiny(HERE / "tiny" / "llama_biased", "llama", SHAPE | dict(attention_bias=True, mlp_bias=True), seed=1)
    with tempfile.TemporaryDirectory() as scratch, (HERE / "variants.jsonl").open("w") as lines:
        for name, (family, changes, context) in VARIANTS.items():
            expected = expected_of(altered_copy(family, changes, Path(scratch, name)), family)
            print(json.dumps(dict(name=name, family=family, changes=changes, context=context, **expected)), file=lines)
        for conversion in CONVERSIONS:
            write_conversion(*conversion, Path(scratch))
