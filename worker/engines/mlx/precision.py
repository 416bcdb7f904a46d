"""Which floats a shard keeps and computes in."""

from collections import Counter
from typing import NamedTuple

import mlx.core as mx

from shardctl.shared.checkpoint.encodings.floats import FLOAT_DTYPES
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.models.blocks import Experts
from shardctl.shared.models.spec import Model

_FLOATS: dict[str, mx.Dtype] = {"f32": mx.float32, "f16": mx.float16, "bf16": mx.bfloat16}


class Precision(NamedTuple):
    """The types of float that one shard uses."""

    weights: mx.Dtype  # of everything but quantised levels, so of their scales too
    activations: mx.Dtype

    @property
    def cache(self) -> mx.Dtype:
        return mx.bfloat16 if self.activations == mx.bfloat16 else mx.float16


def choose_precision(model: Model, manifest: Manifest, on_processor: bool) -> Precision:
    match model.dtype:
        case "f32" | "f16" | "bf16":
            weights = _FLOATS[model.dtype]
        case "q4" | "q8":  # the broker allows 16 bits for a scale
            weights = mx.float16 if _stored_floats(manifest) == mx.float16 else mx.bfloat16
        case _:
            weights = _stored_floats(manifest)
    has_experts = any(isinstance(block, Experts) for block in model.architecture.blocks)
    # On a processor MLX has experts only in float32, and multiplies quantised weights faster in it.
    needs_float32 = on_processor and (has_experts or model.dtype not in _FLOATS)
    return Precision(weights, mx.float32 if needs_float32 else weights)


def narrowed(values: mx.array, dtype: mx.Dtype) -> mx.array:
    """What is too large for float16 saturates, since one infinity would spoil the whole sequence."""
    if dtype == mx.float16 and values.dtype != dtype:
        values = mx.clip(values, mx.finfo(dtype).min, mx.finfo(dtype).max)
    return values.astype(dtype)


def _stored_floats(manifest: Manifest) -> mx.Dtype:
    """The type that most of the checkpoint's tensors of floats have."""
    kinds = Counter(FLOAT_DTYPES[info.dtype] for info in manifest.tensors.values() if info.dtype in FLOAT_DTYPES)
    return _FLOATS[max(kinds, key=kinds.__getitem__, default="f32")]
