"""Random LoRA adapters in PEFT's format, and what PEFT makes of them: see reference/make_adapters.py.

A checkpoint is named by its family, such as `llama`, or as `pictures/gemma3`.
"""

import json

import numpy as np
import safetensors.numpy
from msgspec.structs import replace

from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.shared.protocol.options import ServeOptions
from tests.models import REFERENCE
from tests.reference.random_adapters import SETTINGS, random_adapter

with np.load(REFERENCE / "adapters.npz") as _file:
    _ARRAYS = dict(_file)
PROMPT = _ARRAYS["prompt"]


def peft_modules(checkpoint="llama"):
    """The outputs and inputs of each linear module in its layers, by PEFT's path."""
    return json.loads(_ARRAYS[f"{_folder(checkpoint)}/modules"].item())


def peft_logits(checkpoint="llama"):
    """After the last token of `PROMPT`, with the adapter that `write_adapter` writes by default."""
    return _ARRAYS[f"{_folder(checkpoint)}/logits"]


def adapter_tensors(checkpoint="llama", seed=0):
    return random_adapter(peft_modules(checkpoint), seed)


def write_adapter(folder, checkpoint="llama", tensors=None, **settings):
    """Unless `tensors` are given, it adapts every linear module of every layer."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = adapter_tensors(checkpoint) if tensors is None else tensors
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | SETTINGS | settings))
    return folder


def with_adapter(model, adapter):
    """`model` as `tests.models.describe` gives it, with the adapter in that folder or repository."""
    options = ServeOptions(model.source.location, context=model.context, adapter=str(adapter))
    return replace(model, adapter=CheckpointResolver().describe(options).adapter)


def _folder(checkpoint):
    return checkpoint if "/" in checkpoint else f"tiny/{checkpoint}"
