"""The tiny checkpoints as llama.cpp's converter writes them, without llama.cpp.

`reference/gguf.jsonl` has the converter's metadata, and a checksum of each of its tensors. Every way in which it may
have rearranged a tensor is tried until the checksum matches, so no table of names here can share a mistake with the
product's.
"""

import json
import re
import shutil
import zlib
from functools import cache

import gguf
import numpy as np

from tests.checkpoints import read_tensors, write_tensors
from tests.models import REFERENCE
from tests.reference.random_tensors import random_tensors

RECORDS = {case["name"]: case for case in map(json.loads, (REFERENCE / "gguf.jsonl").read_text().splitlines())}
DELEGATED = [name for name, record in RECORDS.items() if "shapes" in record]

# Settings of the tiny checkpoints that the converter drops, and what a file is taken to mean without them.
_GEMMA3 = {"query_pre_attn_scalar": 32, "layer_types": ["sliding_attention"] * 4}
DROPPED = {
    "mistral": {"sliding_window": None},
    "gemma3_text": _GEMMA3,
    "gemma3-old-spelling": _GEMMA3,
    "gpt_oss": {"swiglu_limit": 7.0},
    "glm4_moe_lite": {"rope_interleave": True},
    "deepseek_v3": {"rope_scaling": {"rope_type": "yarn", "mscale": 1.3}},
}


def write_gguf(path, name="llama", metadata=None, tensors=None, quantisation=None, **options):
    """`metadata` and `tensors` change the file's own, where None removes a key. The options are `GGUFWriter`'s.

    `quantisation` is a type, or a function that gives one for a tensor's name.
    """
    fields = RECORDS[name]["metadata"] | _tokenizer() | (metadata or {})
    return write_file(path, fields, tensors_of(name) | (tensors or {}), quantisation, **options)


def write_file(path, fields, tensors, quantisation=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture"), **options)
    for key, value in fields.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor, values in tensors.items():
        if values is None:
            continue
        if isinstance(values, tuple):  # the name of a type, and its blocks
            writer.add_tensor(tensor, values[1], raw_dtype=gguf.GGMLQuantizationType[values[0]])
            continue
        is_quantised = quantisation and values.ndim > 1 and values.shape[-1] % 32 == 0 and tensor.endswith(".weight")
        if is_quantised and "ffn_gate_inp" not in tensor:
            stored_type = quantisation(tensor) if callable(quantisation) else quantisation
            writer.add_tensor(tensor, gguf.quantize(values, stored_type), raw_dtype=stored_type)
        else:
            writer.add_tensor(tensor, values.copy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_twin(folder, name):
    """The safetensors checkpoint that should give the same answers."""
    record = RECORDS[name]
    if name in DELEGATED:
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(record["config"]))
        write_tensors(folder, {key: ("F32", each.shape, each.tobytes()) for key, each in _originals(name).items()})
        return folder
    shutil.copytree(REFERENCE / "tiny" / record["family"], folder)
    config = json.loads((folder / "config.json").read_text()) | record["changes"]
    config = {key: value for key, value in config.items() if value is not None or key not in record["changes"]}
    (folder / "config.json").write_text(json.dumps(config | DROPPED.get(name, {})))
    return folder


@cache
def tensors_of(name):
    return recorded_tensors(RECORDS[name], _originals(name))


def recorded_tensors(record, originals):
    by_checksum = {zlib.crc32(values.tobytes()): values for values in _rearranged(originals)}
    return {
        tensor: np.array(content if isinstance(content, list) else by_checksum[content], np.float32).reshape(shape)
        for tensor, (shape, content) in record["tensors"].items()
    }


def _tokenizer():
    folder = REFERENCE / "tiny" / "llama"
    plain = list(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"])
    unused = [f"[PAD{token}]" for token in range(257, 288)]
    kinds = [gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.CONTROL] + [gguf.TokenType.UNUSED] * len(unused)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*plain, "<eos>", *unused],
        "tokenizer.ggml.token_type": list(map(int, kinds)),
        "tokenizer.ggml.eos_token_id": 256,
        "tokenizer.chat_template": (folder / "chat_template.jinja").read_text(),
    }


def _originals(name):
    if name in DELEGATED:
        return random_tensors(RECORDS[name]["shapes"])
    return float_tensors(REFERENCE / "tiny" / RECORDS[name]["family"])


def float_tensors(folder):
    """Of a checkpoint in bfloat16."""
    return {
        tensor: (np.frombuffer(content, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)
        for tensor, (_, shape, content) in read_tensors(folder).items()
    }


def _rearranged(tensors):
    for name in [name for name in tensors if ".experts.0." in name]:
        pattern = re.escape(name).replace(r"experts\.0", r"experts\.\d")
        tensors[name.replace(".0.", ".all.")] = np.stack([tensors[n] for n in sorted(tensors) if re.match(pattern, n)])
    forms = {name: list(_forms(name, values)) for name, values in tensors.items()}
    for each in forms.values():
        yield from each
    for parts in (("q_proj", "k_proj", "v_proj"), ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a")):
        for name in [name for name in forms if f".{parts[0]}." in name and "vision" not in name]:
            for form in (0, -1):
                yield np.concatenate([forms.get(name.replace(parts[0], part), forms[name])[form] for part in parts])
    for name in [name for name in tensors if ".all.gate_proj" in name]:
        yield np.concatenate([tensors[name], tensors[name.replace("gate_proj", "up_proj")]], axis=1)


def _forms(name, values):
    """The tensor itself, and what else the converter may make of it. The sizes are those of the tiny checkpoints."""
    yield values
    if "norm" in name:
        yield values + np.float32(1)
    elif "position_embeddings" in name:
        yield values[2:]
    elif "mm_input_projection" in name:
        yield values.astype(np.float16)
    elif "patch_embedder.input_proj" in name:
        yield values.reshape(-1, 4, 4, 3).transpose(0, 3, 1, 2)
    elif "patch_embed.proj.weight" in name:
        yield from values.transpose(2, 0, 1, 3, 4)
    elif re.search(r"\.[qk]_proj", name) and "vision" not in name:
        yield values.reshape(-1, 2, 8, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    elif "kv_b_proj" in name:
        yield values.reshape(4, 48, 32)[:, :32].swapaxes(1, 2)
        yield values.reshape(4, 48, 32)[:, 32:]
    elif "linear_attn.out_proj" in name:
        yield _tiled(values.T).T
    elif re.search("in_proj_qkv|conv1d", name):
        yield np.concatenate([values[:64], _tiled(values[64:])])
    elif "linear_attn" in name:
        yield _tiled(values)
    elif "experts.gate_up_proj" in name or "experts.down_proj" in name:
        outputs_first = values.swapaxes(1, -1)
        yield from (outputs_first, outputs_first[:, ::2], outputs_first[:, 1::2], *np.split(values, 2, axis=1))


def _tiled(values):
    return values.reshape(2, 2, -1).swapaxes(0, 1).reshape(values.shape)
