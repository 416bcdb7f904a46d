"""What `pooling_type` in a GGUF header says of a model's vectors."""

from typing import Any

from shardctl.shared.models.config import unsupported

MEAN, CLS, LAST, RANK = range(1, 5)

_MODES = {MEAN: "mean", CLS: "cls", LAST: "lasttoken"}


def embedder_settings(pooling_type: int) -> dict[str, Any]:
    """For its config. No file says whether vectors are normalised, and the servers that read GGUF all do that."""
    if pooling_type not in _MODES:
        raise unsupported("pooling_type", pooling_type)
    modules = [{"type": name} for name in ("Transformer", "Pooling", "Normalize")]
    return {"sentence_transformers": {"modules": modules, "pooling": {"pooling_mode": _MODES[pooling_type]}}}
