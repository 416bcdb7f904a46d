"""A seeded random checkpoint of Llama-3.2-1B's shape: the real weights are gated, and speed does not need them."""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD_DIM, MLP, VOCABULARY = 16, 2048, 32, 8, 64, 8192, 128_256
_DEVIATION = 0.02
_WEIGHTS_AT_ONCE = 1 << 24


def write_random_checkpoint(folder: Path, tokenizer_donor: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _write_config(folder, tokenizer_donor)
    _write_tokenizer(folder, tokenizer_donor)
    _write_weights(folder / "model.safetensors")


def _write_config(folder: Path, donor: Path) -> None:
    donor_config = json.loads((donor / "config.json").read_bytes())
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "num_hidden_layers": LAYERS,
        "hidden_size": HIDDEN,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "intermediate_size": MLP,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
        "bos_token_id": donor_config["bos_token_id"],
        "eos_token_id": donor_config["eos_token_id"],
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _write_tokenizer(folder: Path, donor: Path) -> None:
    """Pad a real tokenizer with words that no merge reaches, so llama.cpp's converter still recognises it."""
    tokenizer = json.loads((donor / "tokenizer.json").read_bytes())
    words = tokenizer["model"]["vocab"]
    words |= {f"Ġword{token}": token for token in range(len(words), VOCABULARY)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copyfile(donor / "tokenizer_config.json", folder / "tokenizer_config.json")


def _shapes() -> Iterator[tuple[str, tuple[int, ...]]]:
    in_each_layer = {
        "input_layernorm": (HIDDEN,),
        "self_attn.q_proj": (HEADS * HEAD_DIM, HIDDEN),
        "self_attn.k_proj": (KV_HEADS * HEAD_DIM, HIDDEN),
        "self_attn.v_proj": (KV_HEADS * HEAD_DIM, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HEADS * HEAD_DIM),
        "post_attention_layernorm": (HIDDEN,),
        "mlp.gate_proj": (MLP, HIDDEN),
        "mlp.up_proj": (MLP, HIDDEN),
        "mlp.down_proj": (HIDDEN, MLP),
    }
    yield "model.embed_tokens.weight", (VOCABULARY, HIDDEN)
    for layer in range(LAYERS):
        for name, shape in in_each_layer.items():
            yield f"model.layers.{layer}.{name}.weight", shape
    yield "model.norm.weight", (HIDDEN,)


def _header() -> bytes:
    entries, start = {}, 0
    for name, shape in _shapes():
        end = start + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_weights(path: Path) -> None:
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(_header())
        for _, shape in _shapes():
            total = math.prod(shape)
            for start in range(0, total, _WEIGHTS_AT_ONCE):
                count = min(_WEIGHTS_AT_ONCE, total - start)
                is_norm = len(shape) == 1
                weights = (
                    np.ones(count, np.float32) if is_norm else random.standard_normal(count, np.float32) * _DEVIATION
                )
                file.write((weights.view(np.uint32) >> 16).astype("<u2").tobytes())
