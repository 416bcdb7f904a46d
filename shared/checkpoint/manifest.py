"""All that there is to know of a checkpoint before fetching its weights."""

import re
from typing import Any

from msgspec import Struct

from shardctl.shared.checkpoint.safetensors import TensorInfo
from shardctl.shared.models.spec import Source

_LANGUAGE_MODEL = re.compile(r"^(?:language_model\.|(model\.)language_model\.)")
_OTHER_MODALITY = re.compile(r"(?:model\.)?(?:vision_tower|multi_modal_projector)\.")


class Manifest(Struct, frozen=True):
    source: Source
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]


def language_tensors(tensors: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Those of the language model, under the names that they have in a checkpoint of text alone."""
    return {_LANGUAGE_MODEL.sub(r"\1", name): info for name, info in tensors.items() if not _OTHER_MODALITY.match(name)}
