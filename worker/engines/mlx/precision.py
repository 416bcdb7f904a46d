"""Which floats a shard keeps and computes in."""

from collections import Counter
from typing import NamedTuple

import mlx.core as mx

from shardctl.shared.checkpoint.encodings.floats import FLOAT_DTYPES
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.models.dtypes import Dtype
from shardctl.shared.models.spec import Model
from shardctl.worker.engines.mlx.ggml_forms import AFFINE_BITS

FLOATS: dict[str, mx.Dtype] = {"f32": mx.float32, "f16": mx.float16, "bf16": mx.bfloat16}
_WITH_EXPERTS = frozenset({"experts", "experts_beside_mlp"})


class Precision(NamedTuple):
    """The types of float that one shard uses."""

    weights: Dtype  # of matrices, or of their scales if they are quantised
    activations: mx.Dtype  # of products

    @property
    def cache(self) -> mx.Dtype:
        return mx.bfloat16 if self.activations == mx.bfloat16 else mx.float16


def choose_precision(model: Model, manifest: Manifest, on_processor: bool) -> Precision:
    weights = _weight_floats(model, manifest)
    has_experts = bool(model.architecture.block_kinds & _WITH_EXPERTS)
    # On a processor MLX has experts only in float32, and multiplies quantised weights faster in it.
    needs_float32 = on_processor and (has_experts or model.dtype not in FLOATS)
    return Precision(weights, mx.float32 if needs_float32 else FLOATS[weights])


def narrowed(values: mx.array, dtype: mx.Dtype) -> mx.array:
    """What is too large for float16 saturates, since one infinity would spoil the whole sequence."""
    if dtype == mx.float16 and values.dtype != dtype:
        values = mx.clip(values, mx.finfo(dtype).min, mx.finfo(dtype).max)
    return values.astype(dtype)


def _weight_floats(model: Model, manifest: Manifest) -> Dtype:
    """Where the model is not all one float, the broker allows 16 bits, or for MLX's scales what they have."""
    match model.dtype:
        case "f32" | "f16" | "bf16" as stated:
            return stated
        case "q4" | "q8":
            return "f16" if _stored_floats(manifest) == "f16" else "bf16"
    if "mlx-affine" in model.kept_encodings:
        return _stored_floats(manifest)
    return "f16" if model.kept_encodings & {"f16", *AFFINE_BITS} else "bf16"  # ggml's scales are float16


def _stored_floats(manifest: Manifest) -> Dtype:
    """The type that most of the checkpoint's tensors of floats have."""
    tensors = manifest.language_tensors.values()
    kinds = Counter(FLOAT_DTYPES[info.dtype] for info in tensors if info.dtype in FLOAT_DTYPES)
    return max(kinds, key=kinds.__getitem__, default="f32")
