"""Seeded random checkpoints of well-known shapes: the real weights are gated, and speed does not need them."""

import json
import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_ACTIVE_EXPERTS = 8
_DEVIATION = 0.02
_WEIGHTS_AT_ONCE = 1 << 24
_GROUP = 64
_ITEM_BYTES = {"BF16": 2, "F16": 2, "U32": 4}


@dataclass(frozen=True)
class Shape:
    """The sizes in which the models here differ. One with experts is a Qwen3, and any other a Llama."""

    layers: int
    hidden: int
    mlp: int  # the width of the one MLP, or of each expert
    head_dim: int
    is_tied: bool
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128_256
    experts: int = 0
    is_mlx_4bit: bool = False


LLAMA_3_2_1B = Shape(layers=16, hidden=2048, mlp=8192, head_dim=64, is_tied=True)
LLAMA_3_8B_4BIT = Shape(layers=32, hidden=4096, mlp=14336, head_dim=128, is_tied=False, is_mlx_4bit=True)
# Cut to 4 layers and SmolLM2's vocabulary.
QWEN3_30B_A3B = Shape(4, hidden=2048, mlp=768, head_dim=128, is_tied=False, kv_heads=4, vocabulary=49_152, experts=128)


def checkpoint_bytes(shape: Shape) -> int:
    return sum(_ITEM_BYTES[dtype] * math.prod(sizes) for _, dtype, sizes in _tensors(shape))


def write_random_checkpoint(folder: Path, shape: Shape, tokenizer_donor: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _write_config(folder, shape, tokenizer_donor)
    _write_tokenizer(folder, shape, tokenizer_donor)
    _write_weights(folder / "model.safetensors", shape)


def _write_config(folder: Path, shape: Shape, donor: Path) -> None:
    donor_config = json.loads((donor / "config.json").read_bytes())
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "intermediate_size": shape.mlp,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "tie_word_embeddings": shape.is_tied,
        "torch_dtype": "bfloat16",
        "bos_token_id": donor_config["bos_token_id"],
        "eos_token_id": donor_config["eos_token_id"],
    }
    if shape.experts:
        config |= {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "moe_intermediate_size": shape.mlp,
            "num_experts": shape.experts,
            "num_experts_per_tok": _ACTIVE_EXPERTS,
            "norm_topk_prob": True,
        }
    if shape.is_mlx_4bit:
        config["quantization"] = {"group_size": _GROUP, "bits": 4}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def padded(words: dict[str, int], vocabulary: int) -> dict[str, int]:
    """A real tokenizer's words, and more that no merge reaches, so llama.cpp's converter still recognises it."""
    return words | {f"Ġword{token}": token for token in range(len(words), vocabulary)}


def _write_tokenizer(folder: Path, shape: Shape, donor: Path) -> None:
    tokenizer = json.loads((donor / "tokenizer.json").read_bytes())
    tokenizer["model"]["vocab"] = padded(tokenizer["model"]["vocab"], shape.vocabulary)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copyfile(donor / "tokenizer_config.json", folder / "tokenizer_config.json")


def _modules(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden = shape.hidden
    queries = shape.head_dim * shape.heads
    keys = shape.head_dim * shape.kv_heads
    in_each_layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
    }
    for mlp in [f"mlp.experts.{expert}" for expert in range(shape.experts)] or ["mlp"]:
        in_each_layer[f"{mlp}.gate_proj"] = in_each_layer[f"{mlp}.up_proj"] = shape.mlp, hidden
        in_each_layer[f"{mlp}.down_proj"] = hidden, shape.mlp
    if shape.experts:
        in_each_layer["mlp.gate"] = shape.experts, hidden
        in_each_layer["self_attn.q_norm"] = in_each_layer["self_attn.k_norm"] = (shape.head_dim,)
    yield "model.embed_tokens", (shape.vocabulary, hidden)
    for layer in range(shape.layers):
        yield from ((f"model.layers.{layer}.{name}", sizes) for name, sizes in in_each_layer.items())
    yield "model.norm", (hidden,)
    if not shape.is_tied:
        yield "lm_head", (shape.vocabulary, hidden)


def _tensors(shape: Shape) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    for module, sizes in _modules(shape):
        if not shape.is_mlx_4bit or len(sizes) == 1:
            yield f"{module}.weight", "F16" if shape.is_mlx_4bit else "BF16", sizes
            continue
        rows, columns = sizes
        yield f"{module}.weight", "U32", (rows, columns // 8)
        yield from ((f"{module}.{part}", "F16", (rows, columns // _GROUP)) for part in ("scales", "biases"))


def _header(shape: Shape) -> bytes:
    entries = {}
    start = 0
    for name, dtype, sizes in _tensors(shape):
        end = start + _ITEM_BYTES[dtype] * math.prod(sizes)
        entries[name] = {"dtype": dtype, "shape": sizes, "data_offsets": (start, end)}
        start = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_weights(path: Path, shape: Shape) -> None:
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(_header(shape))
        for name, dtype, sizes in _tensors(shape):
            total = math.prod(sizes)
            # An embedding that outweighs the layers keeps tokens apart, so that they pick many experts as real ones do.
            deviation = 10.0 if shape.experts and "embed" in name else _DEVIATION
            for start in range(0, total, _WEIGHTS_AT_ONCE):
                file.write(_values(random, name, dtype, min(_WEIGHTS_AT_ONCE, total - start), deviation))


def _values(random: np.random.Generator, name: str, dtype: str, count: int, deviation: float) -> bytes:
    if dtype == "U32":
        return random.bytes(4 * count)
    step = deviation / 4.6  # that of evenly spread levels of four bits
    if "norm" in name:
        values = np.full(count, 1.0, np.float32)
    elif "scales" in name:
        values = np.full(count, step, np.float32)
    elif "biases" in name:
        values = np.full(count, -7.5 * step, np.float32)
    else:
        values = random.standard_normal(count, np.float32) * deviation
    if dtype == "F16":
        return values.astype("<f2").tobytes()
    return (values.view(np.uint32) >> 16).astype("<u2").tobytes()
