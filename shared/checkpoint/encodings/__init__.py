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
def encodings() -> dict[tuple[str | None, str], type[Encoding]]:
    """By the `quant_method` and the `TensorInfo.dtype` that mark each."""
    found: dict[tuple[str | None, str], type[Encoding]] = {}
    for encoding in subclasses_in(__name__, Encoding):
        if inspect.isabstract(encoding):
            continue
        for stored_type in encoding.stored_types:
            mark = encoding.quant_method, stored_type
            assert mark not in found, f"two encodings claim {mark}"
            found[mark] = encoding
    return found


def find_encoding(stored_type: str, quantisation: Mapping[str, Any]) -> type[Encoding] | None:
    """That of the config's method, or else one that needs no method, as plain floats beside quantised weights do."""
    method = quantisation.get("quant_method") or None
    return encodings().get((method, stored_type)) or encodings().get((None, stored_type))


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
