"""How tensors are stored, a file for each encoding. Every `Encoding` in this folder is found by itself."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

from shardctl.shared.checkpoint.encodings.base import Encoding
from shardctl.shared.checkpoint.encodings.mlx_affine import check_mlx_settings
from shardctl.shared.errors import ModelError
from shardctl.shared.subclasses import subclasses_in


@cache
def encodings() -> dict[str, type[Encoding]]:
    """By the `TensorInfo.dtype` that marks each."""
    found = [encoding for encoding in subclasses_in(__name__, Encoding) if not inspect.isabstract(encoding)]
    return {stored_type: encoding for encoding in found for stored_type in encoding.stored_types}


def check_quantisation(quantisation: Mapping[str, Any]) -> None:
    """Refuse, by name, a config that announces weights which no encoding reads."""
    method = quantisation.get("quant_method")
    if not method and (not quantisation or "bits" in quantisation):  # MLX names no method
        check_mlx_settings(quantisation)
    elif not method or all(method != encoding.quant_method for encoding in encodings().values()):
        raise ModelError(
            f"The weights are quantised with {method or 'an unknown method'}, which is not supported. Use the original "
            "checkpoint with --dtype q4 or q8, or a 4- or 8-bit MLX one."
        )
