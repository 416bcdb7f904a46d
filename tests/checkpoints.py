"""Checkpoints that tests make out of the tiny ones."""

import json
import shutil
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.sources import pin
from shardctl.shared.checkpoint.tensor_finder import TensorFinder
from shardctl.worker.weights.checkpoint import Checkpoint
from tests.models import REFERENCE, describe, with_layers

VARIANTS = {case["name"]: case for case in map(json.loads, (REFERENCE / "variants.jsonl").read_text().splitlines())}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def make_variant(name, folder):
    """A change of None removes its key."""
    changes = VARIANTS[name]["changes"]
    shutil.copytree(REFERENCE / "tiny" / VARIANTS[name]["family"], folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not None or key not in changes}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def read_tensors(folder):
    """By name: the dtype as safetensors spells it, the shape, and the bytes."""
    content = Path(folder, "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = {name: entry for name, entry in json.loads(content[8:start]).items() if name != "__metadata__"}
    return {name: (e["dtype"], e["shape"], content[start:][slice(*e["data_offsets"])]) for name, e in header.items()}


def write_tensors(folder, tensors, files=1):
    """Replace the folder's weights. Nothing is aligned, as in the files that MLX writes."""
    for old in Path(folder).glob("model*.safetensors*"):
        old.unlink()
    names, weight_map = sorted(tensors), {}
    for index in range(files):
        file = f"model-{index + 1:05}-of-{files:05}.safetensors" if files > 1 else "model.safetensors"
        own, header, end = names[index * len(names) // files : (index + 1) * len(names) // files], {}, 0
        for name in own:
            dtype, shape, content = tensors[name]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + len(content)]}
            weight_map[name] = file
        text = json.dumps(header).encode()
        text += b" " * (1 - len(text) % 2)
        Path(folder, file).write_bytes(len(text).to_bytes(8, "little") + text + b"".join(tensors[n][2] for n in own))
    if files > 1:
        Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def with_random_layers(folder, family, layers):
    """A model in float32 of any layers that the family has names for, between its tiny embedding and head."""
    shutil.copytree(REFERENCE / "tiny" / family, folder)
    model = with_layers(describe(folder, "f32"), layers)
    tensors = {name: tensor for name, tensor in read_tensors(folder).items() if ".layers." not in name}
    random = np.random.default_rng(0)
    for index, layer in enumerate(layers):
        weights = layer.weights(model.architecture.hidden).values()
        finder = TensorFinder(Manifest(model.source, {}, {}), model.architecture, weights, index)
        for part in (finder.locate(tensor) for weight in weights for tensor in weight.tensors):
            deviation = part.shape[-1] ** -0.5 if len(part.shape) > 1 else 0.7
            values = random.standard_normal(part.shape, np.float32) * deviation
            tensors[part.tensor] = "F32", part.shape, values.tobytes()
    write_tensors(folder, tensors)
    return replace(model, source=pin(str(folder)))


def with_a_vision_tower(folder):
    """Gemma 3 as it is published from 4B up, in three files."""
    shutil.copytree(REFERENCE / "tiny" / "gemma3_text", folder)
    tensors = {f"language_model.{name}": tensor for name, tensor in read_tensors(folder).items()}
    write_tensors(folder, tensors | {"vision_tower.vision_model.encoder.layers.0.weight": ("F16", [2, 2], bytes(8))}, 3)
    text = json.loads((folder / "config.json").read_text())
    for usual in ("hidden_activation", "query_pre_attn_scalar", "rope_parameters", "tie_word_embeddings"):
        del text[usual]
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text, "vision_config": {}}))
    return folder


def tower_values(source, broker=None):
    """The decoded values of each tensor that the tower uses, flat, and under one of Gemma 3's two spellings."""
    checkpoint = Checkpoint(source, lambda _: None, broker)
    manifest = checkpoint.manifest
    checkpoint.fetch(manifest.tower_tensors)
    values = {}
    for name, encoding in manifest.tower_encodings(manifest.tower()).items():
        tensors = [checkpoint[each] for each in encoding.tensor_names(name)]
        spelling = name.replace("vision_tower.vision_model.", "vision_tower.")
        values[spelling] = encoding.decode(tensors, 0, tensors[0].rows).ravel()
    return values
