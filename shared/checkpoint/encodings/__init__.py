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
        return
    kinds = [(stored_type, kind) for (other, stored_type), kind in encodings().items() if method and other == method]
    if not kinds:
        scheme = quantisation.get("quant_algo") or quantisation.get("format")  # of ModelOpt, or of compressed-tensors
        name = f"{method} ({scheme})" if method and scheme else method or "an unknown method"
        raise ModelError(
            f"The weights are quantised with {name!s:.200}, which is not supported. Use a GGUF file, the original "
            "checkpoint with --dtype q4 or q8, or a 4- or 8-bit MLX one."
        )
    for stored_type, kind in kinds:
        kind.announced(stored_type, quantisation)  # which refuses settings that it does not implement
