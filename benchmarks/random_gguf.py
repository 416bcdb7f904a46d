"""Seeded random GGUF files. As a command, it writes two models with experts, cut to 4 layers and SmolLM2's vocabulary.

The blocks are drawn as they are stored, in the types of the published files, since quantising billions of random
weights would take longer than the benchmark.
"""

import argparse
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from benchmarks.models import tokenizer_donor
from benchmarks.random_checkpoint import Shape, padded

_DEVIATION = 0.02
# A tensor repeats so many blocks. It is a prime, so that its rows still differ.
_DRAWN_BLOCKS = 131_071

# By name: the type, and the shape in weights.
Tensors = dict[str, tuple[Type, tuple[int, ...]]]


@dataclass(frozen=True)
class GgufShape:
    """What llama.cpp's converter would write for a model, but for the values of its weights."""

    architecture: str
    hidden: int
    metadata: Mapping[str, Any]  # under the architecture's prefix
    embedding_type: Type
    head_type: Type
    layer_tensors: Callable[[int], Tensors]
    layers: int = 4
    vocabulary: int = 49_152
    second_norm: str = "post_attention_norm"


def llama_gguf(shape: Shape, is_quantised: bool) -> GgufShape:
    """A Llama in the types of Q4_K_M, or in BF16."""
    usual, finer = (Type.Q4_K, Type.Q6_K) if is_quantised else (Type.BF16, Type.BF16)
    queries = shape.heads * shape.head_dim
    keys = shape.kv_heads * shape.head_dim

    def layer_tensors(layer: int) -> Tensors:
        # Q4_K_M spends more on the first and the last eighth of the layers, and on every third between them.
        eighth = shape.layers // 8
        is_finer = layer < eighth or layer >= 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
        return {
            "attn_q.weight": (usual, (queries, shape.hidden)),
            "attn_k.weight": (usual, (keys, shape.hidden)),
            "attn_v.weight": (finer if is_finer else usual, (keys, shape.hidden)),
            "attn_output.weight": (usual, (shape.hidden, queries)),
            "ffn_gate.weight": (usual, (shape.mlp, shape.hidden)),
            "ffn_up.weight": (usual, (shape.mlp, shape.hidden)),
            "ffn_down.weight": (finer if is_finer else usual, (shape.hidden, shape.mlp)),
        }

    return GgufShape(
        architecture="llama",
        hidden=shape.hidden,
        metadata={
            "attention.head_count": shape.heads,
            "attention.head_count_kv": shape.kv_heads,
            "attention.key_length": shape.head_dim,
            "attention.value_length": shape.head_dim,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.freq_base": 500_000.0,
            "rope.dimension_count": shape.head_dim,
            "feed_forward_length": shape.mlp,
            "vocab_size": shape.vocabulary,
        },
        embedding_type=usual,
        head_type=finer,
        layer_tensors=layer_tensors,
        layers=shape.layers,
        vocabulary=shape.vocabulary,
        second_norm="ffn_norm",
    )


def _hybrid_layer(layer: int) -> Tensors:
    finer = Type.Q6_K if layer % 2 else Type.Q4_K  # Q4_K_M spends more on half of its layers
    attention: Tensors = {
        "attn_q.weight": (Type.Q4_K, (8192, 2048)),
        "attn_k.weight": (Type.Q4_K, (512, 2048)),
        "attn_v.weight": (finer, (512, 2048)),
        "attn_output.weight": (Type.Q4_K, (2048, 4096)),
        "attn_q_norm.weight": (Type.F32, (256,)),
        "attn_k_norm.weight": (Type.F32, (256,)),
    }
    gated_delta: Tensors = {
        "attn_qkv.weight": (finer, (8192, 2048)),
        "attn_gate.weight": (Type.Q4_K, (4096, 2048)),
        "ssm_alpha.weight": (Type.Q4_K, (32, 2048)),
        "ssm_beta.weight": (Type.Q4_K, (32, 2048)),
        "ssm_conv1d.weight": (Type.F32, (8192, 4)),
        "ssm_dt.bias": (Type.F32, (32,)),
        "ssm_a": (Type.F32, (32,)),
        "ssm_norm.weight": (Type.F32, (128,)),
        "ssm_out.weight": (Type.Q4_K, (2048, 4096)),
    }
    return (attention if layer % 4 == 3 else gated_delta) | {
        "ffn_gate_inp.weight": (Type.F32, (256, 2048)),
        "ffn_gate_exps.weight": (Type.Q4_K, (256, 512, 2048)),
        "ffn_up_exps.weight": (Type.Q4_K, (256, 512, 2048)),
        "ffn_down_exps.weight": (finer, (256, 2048, 512)),
        "ffn_gate_inp_shexp.weight": (Type.F32, (2048,)),
        "ffn_gate_shexp.weight": (Type.Q4_K, (512, 2048)),
        "ffn_up_shexp.weight": (Type.Q4_K, (512, 2048)),
        "ffn_down_shexp.weight": (finer, (2048, 512)),
    }


def _gpt_oss_layer(_: int) -> Tensors:
    matrices: Tensors = {
        "attn_q": (Type.Q8_0, (4096, 2880)),
        "attn_k": (Type.Q8_0, (512, 2880)),
        "attn_v": (Type.Q8_0, (512, 2880)),
        "attn_output": (Type.Q8_0, (2880, 4096)),
        "ffn_gate_inp": (Type.F32, (32, 2880)),
        "ffn_gate_exps": (Type.MXFP4, (32, 2880, 2880)),
        "ffn_up_exps": (Type.MXFP4, (32, 2880, 2880)),
        "ffn_down_exps": (Type.MXFP4, (32, 2880, 2880)),
    }
    tensors: Tensors = {"attn_sinks.weight": (Type.F32, (64,))}
    for module, (stored_type, shape) in matrices.items():
        tensors[f"{module}.weight"] = stored_type, shape
        tensors[f"{module}.bias"] = Type.F32, shape[:-1]
    return tensors


QWEN3_5_35B_A3B = GgufShape(
    architecture="qwen35moe",
    hidden=2048,
    metadata={
        "attention.head_count": 16,
        "attention.head_count_kv": 2,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 32,
        "ssm.inner_size": 4096,
        "expert_count": 256,
        "expert_used_count": 8,
        "expert_feed_forward_length": 512,
        "expert_shared_feed_forward_length": 512,
    },
    embedding_type=Type.Q4_K,
    head_type=Type.Q6_K,
    layer_tensors=_hybrid_layer,
)
GPT_OSS_20B = GgufShape(
    architecture="gpt-oss",
    hidden=2880,
    metadata={
        "attention.head_count": 64,
        "attention.head_count_kv": 8,
        "attention.key_length": 64,
        "attention.value_length": 64,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 128,
        "rope.freq_base": 150_000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
        "feed_forward_length": 2880,
        "expert_count": 32,
        "expert_used_count": 4,
        "expert_feed_forward_length": 2880,
    },
    embedding_type=Type.Q8_0,
    head_type=Type.Q8_0,
    layer_tensors=_gpt_oss_layer,
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.random_gguf", description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write both files, of about 2 GB each")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    write_random_gguf(folder / "qwen3.5-shape-Q4_K_M.gguf", QWEN3_5_35B_A3B, tokenizer_donor())
    write_random_gguf(folder / "gpt-oss-shape-MXFP4.gguf", GPT_OSS_20B, tokenizer_donor())


def tensor_bytes(shape: GgufShape) -> int:
    return sum(_stored_bytes(stored_type, size) for stored_type, size in _tensors(shape).values())


def write_random_gguf(path: Path, shape: GgufShape, tokenizer_donor: Path) -> None:
    writer = gguf.GGUFWriter(path, shape.architecture)
    sizes = {"block_count": shape.layers, "embedding_length": shape.hidden, "context_length": 131_072}
    for key, value in {**sizes, **shape.metadata}.items():
        value_type = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{shape.architecture}.{key}", value, value_type)
    _add_tokenizer(writer, tokenizer_donor, shape.vocabulary)
    for name, (stored_type, size) in _tensors(shape).items():
        # Any type but uint8 tells the writer that the size counts weights, and not bytes.
        writer.add_tensor_info(name, size, np.dtype(np.float32), _stored_bytes(stored_type, size), stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for name, (stored_type, size) in _tensors(shape).items():
        writer.write_tensor_data(_values(random, name, stored_type, size))
    writer.close()


def _stored_bytes(stored_type: Type, size: tuple[int, ...]) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(size, stored_type))


def _add_tokenizer(writer: gguf.GGUFWriter, donor: Path, vocabulary: int) -> None:
    tokenizer = json.loads((donor / "tokenizer.json").read_bytes())
    words = padded(tokenizer["model"]["vocab"], vocabulary)
    controls = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(words, key=words.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in controls else gguf.TokenType.NORMAL for token in range(len(words))]
    )
    gguf.SpecialVocab(donor, load_merges=True).add_to_gguf(writer, quiet=True)


def _tensors(shape: GgufShape) -> Tensors:
    norm = Type.F32, (shape.hidden,)
    tensors: Tensors = {
        "token_embd.weight": (shape.embedding_type, (shape.vocabulary, shape.hidden)),
        "output_norm.weight": norm,
        "output.weight": (shape.head_type, (shape.vocabulary, shape.hidden)),
    }
    for layer in range(shape.layers):
        own = {"attn_norm.weight": norm, f"{shape.second_norm}.weight": norm} | shape.layer_tensors(layer)
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in own.items()}
    return tensors


def _values(random: np.random.Generator, name: str, stored_type: Type, shape: tuple[int, ...]) -> NDArray[Any]:
    if "norm" in name:
        return np.ones(shape, np.float32)
    if name.endswith("ssm_a"):  # the logarithm of a decay
        return -random.uniform(0.1, 1, shape).astype(np.float32)
    if stored_type == Type.F32:
        return random.standard_normal(shape, np.float32) * _DEVIATION
    # An embedding that outweighs the layers keeps tokens apart, so that they pick many experts as real ones do.
    deviation = 10.0 if name == "token_embd.weight" else _DEVIATION
    blocks = np.roll(_drawn_blocks(stored_type, deviation), random.integers(_DRAWN_BLOCKS), axis=0)
    return np.resize(blocks, _stored_bytes(stored_type, shape))


@cache
def _drawn_blocks(stored_type: Type, deviation: float) -> NDArray[np.uint8]:
    """A row of bytes for each."""
    random = np.random.default_rng(0)
    if stored_type == Type.BF16:
        return gguf.quantize(random.standard_normal((_DRAWN_BLOCKS, 1), np.float32) * deviation, stored_type)
    _, block_bytes = gguf.GGML_QUANT_SIZES[stored_type]
    blocks = random.integers(256, size=(_DRAWN_BLOCKS, block_bytes), dtype=np.uint8)
    offset, scales = _scales(stored_type, deviation)
    blocks[:, offset : offset + scales.nbytes] = scales.view(np.uint8)
    return blocks


def _scales(stored_type: Type, deviation: float) -> tuple[int, NDArray[Any]]:
    """Where a block has its scales, and those that give its random bytes about that deviation."""
    by_type: dict[Type, tuple[int, NDArray[Any]]] = {
        Type.Q8_0: (0, np.array([deviation / 74], "<f2")),
        Type.Q4_K: (0, np.array([deviation / 260, 7.5 * deviation / 260], "<f2")),  # the second centres the weights
        Type.Q6_K: (208, np.array([deviation / 1370], "<f2")),
        Type.MXFP4: (0, np.array([127 + round(math.log2(deviation / 2.9))], np.uint8)),
    }
    return by_type[stored_type]


if __name__ == "__main__":
    main()
