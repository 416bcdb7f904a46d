"""The tiny checkpoints that see as llama.cpp's converter writes them: a model, and its mmproj file."""

import json
from functools import cache

from gguf import TokenType

from tests.gguf_files import float_tensors, recorded_tensors, write_file
from tests.models import REFERENCE

PAIRS = {case["name"]: case for case in map(json.loads, (REFERENCE / "gguf-pictures.jsonl").read_text().splitlines())}

# Where the tiny checkpoints differ from the published ones in what the converter drops, these keys say it.
_GEMMA4 = {"clip.vision.image_max_pixels": 70 * 12**2}
_DROPPED_OF_TOWER = {
    "gemma4": _GEMMA4,
    "gemma4_bidirectional": _GEMMA4,
    "qwen3_5": {"clip.vision.image_min_pixels": 256, "clip.vision.image_max_pixels": 2560},
}
_DROPPED_OF_MODEL = {"gemma3": {"gemma3.attention.scale": 256**-0.5, "gemma3.attention.sliding_window_pattern": 2}}


def write_pair(folder, name):
    """Return the model's file. Served in f32, it should give what `picture_case(name)` has."""
    write_mmproj(folder / "mmproj-F32.gguf", name)
    return write_model(folder / "model-F32.gguf", name)


def write_model(path, name, metadata=None):
    fields = PAIRS[name]["model"]["metadata"] | _DROPPED_OF_MODEL.get(name, {}) | _tokenizer(name)
    return write_file(path, fields | (metadata or {}), pair_tensors(name, "model"))


def write_mmproj(path, name, metadata=None, tensors=None, quantisation=None):
    """The arguments are those of `write_gguf`."""
    fields = PAIRS[name]["mmproj"]["metadata"] | {"general.type": "mmproj"} | _DROPPED_OF_TOWER.get(name, {})
    return write_file(path, fields | (metadata or {}), pair_tensors(name, "mmproj") | (tensors or {}), quantisation)


@cache
def pair_tensors(name, file):
    return recorded_tensors(PAIRS[name][file], float_tensors(REFERENCE / "pictures" / name))


def _tokenizer(name):
    folder = REFERENCE / "pictures" / name
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    kinds = dict.fromkeys(tokenizer["model"]["vocab"], TokenType.NORMAL)
    for token in tokenizer["added_tokens"]:
        kinds[token["content"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    kinds |= {f"[PAD{token}]": TokenType.UNUSED for token in range(len(kinds), 288)}
    tokens = list(kinds)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": list(map(int, kinds.values())),
        "tokenizer.ggml.bos_token_id": tokens.index("<bos>") if "<bos>" in kinds else None,
        "tokenizer.ggml.eos_token_id": 256,
        "tokenizer.ggml.padding_token_id": tokens.index("<pad>"),
        "tokenizer.chat_template": (folder / "chat_template.jinja").read_text(),
    }
