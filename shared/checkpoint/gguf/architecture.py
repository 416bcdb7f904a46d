"""The base of every GGUF architecture: how llama.cpp's converter describes the plain transformer."""

import math
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from msgspec.structs import replace

from shardctl.shared.checkpoint.tensors import TensorInfo
from shardctl.shared.models.config import Config, unsupported
from shardctl.shared.models.rope_config import yarn_mscale

_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(.+)")
# Of layers, heads or experts. Each costs time to describe, so a header may not claim billions.
_MAX_COUNT = 4096
_NOT_IMPLEMENTED = (
    "attention.clamp_kqv",
    "attention.max_alibi_bias",
    "attention.rope_pattern",
    "attention.scale",
    "attention.temperature_scale",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "rope.scaling.alpha",
)
_YARN_SETTINGS = {
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}


class GgufArchitecture:
    """The files of one `general.architecture`, and the config and the tensor names that transformers has for them.

    A subclass in `architectures/` overrides what sets it apart. Its `Family` does the rest.
    """

    name: ClassVar[str]
    model_type: ClassVar[str]
    is_causal: ClassVar[bool] = True
    norm_eps_key: ClassVar[str] = "attention.layer_norm_rms_epsilon"
    # Keys that it reads, and that other architectures refuse.
    implemented: ClassVar[tuple[str, ...]] = ()
    # The values of `hidden_activation` that mean its family's own.
    activations: ClassVar[tuple[str, ...]] = ("silu", "swish", "swiglu")

    # From a GGUF module to one that the family knows, which keeps its `.weight` or `.bias`; or from tensor to tensor.
    model_tensors: ClassVar[dict[str, str]] = {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
    }
    layer_prefix: ClassVar[str] = "model.layers."
    layer_tensors: ClassVar[dict[str, str]] = {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_qkv": "self_attn.qkv_proj",
        "attn_output": "self_attn.o_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "ffn_norm": "post_attention_layernorm",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate_exps": "mlp.switch_mlp.gate_proj",
        "ffn_up_exps": "mlp.switch_mlp.up_proj",
        "ffn_down_exps": "mlp.switch_mlp.down_proj",
        "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    }
    # Tensors of which the file holds a function, each with the `TensorInfo.dtype` that undoes it.
    derived_tensors: ClassVar[dict[str, str]] = {}
    # Tensors that a file may have though the model does not use them. Any other such tensor is refused.
    spare_tensors: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo], read_factors: Callable[[str], list[float]]
    ) -> None:
        """`read_factors` gives the values of a small tensor, which then counts as a part of the config."""
        self.metadata = Config(settings_under(f"{self.name}.", metadata))
        self._tensors = dict(tensors)
        self._read_factors = read_factors

    def check(self) -> None:
        """Refuse the settings that would otherwise be ignored."""
        metadata = self.metadata
        for key in _NOT_IMPLEMENTED:
            if metadata.flag(key) and key not in self.implemented:
                raise unsupported(key, metadata.values[key])
        metadata.require_value("attention.causal", self.is_causal)
        if (activation := metadata.optional("hidden_activation", str)) not in (None, *self.activations):
            raise unsupported("hidden_activation", activation)

    def config(self) -> dict[str, Any]:
        return self.sizes() | {
            "max_position_embeddings": self.metadata.required("context_length", int),
            "rms_norm_eps": self.norm_eps,
            "tie_word_embeddings": not self.has("output.weight"),
            "num_key_value_heads": self.in_layer("attention.head_count_kv", 0),
            "head_dim": self.head_dim,
            "attention_bias": self.has_in_a_layer("attn_q.bias", "attn_qkv.bias", "attn_output.bias"),
            "rope_parameters": self.rope(),
        }

    def sizes(self) -> dict[str, Any]:
        """The part of the config that encoders have too."""
        return {
            "model_type": self.model_type,
            "num_hidden_layers": self.layer_count,
            "hidden_size": self.metadata.required("embedding_length", int),
            "vocab_size": self.rows_of("token_embd.weight"),
            "num_attention_heads": self.count("attention.head_count"),
            "intermediate_size": self.in_layer("feed_forward_length", 0),
        }

    def rope(self) -> dict[str, Any]:
        """That of the layers that see the whole context."""
        rotated = self.metadata.get("rope.dimension_count", self.head_dim)
        theta = self.metadata.get("rope.freq_base", 10_000.0)
        return {"rope_theta": theta, "partial_rotary_factor": share(rotated, self.head_dim)} | self.rope_scaling()

    def rope_scaling(self) -> dict[str, Any]:
        metadata = self.metadata
        metadata.require_value("rope.scaling.attn_factor", 1.0)
        kind = metadata.get("rope.scaling.type", "linear")
        factor = metadata.optional("rope.scaling.factor", float) or metadata.optional("rope.scale_linear", float)
        if kind == "none" or not factor:
            return {"rope_type": "default"}
        if kind == "linear":
            return {"rope_type": "linear", "factor": factor}
        if kind != "yarn":
            raise unsupported("rope.scaling.type", kind)
        metadata.require_value("rope.scaling.yarn_ext_factor", 1.0)
        stated = {name: metadata.values[key] for name, key in _YARN_SETTINGS.items() if key in metadata.values}
        if math.isclose(stated.get("attention_factor", 0), yarn_mscale(factor), rel_tol=1e-6):
            del stated["attention_factor"]  # it is the usual one, rounded
        original = metadata.get("rope.scaling.original_context_length", metadata.required("context_length", int))
        return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original} | stated

    def weights(self) -> dict[str, TensorInfo]:
        """By their GGUF names. Layers after the last, which predict further tokens, are left out."""
        further = range(self.layer_count, self.count("block_count"))
        weights = {name: info for name, info in self._tensors.items() if layer_of(name)[0] not in further}
        for name, info in weights.items():
            if dtype := self.derived_tensors.get(layer_of(name)[1]):
                if info.dtype != "F32":
                    raise ValueError(f"its {name} is not stored as F32")
                weights[name] = replace(info, dtype=dtype)
        return weights

    def name_in_family(self, name: str) -> str | None:
        layer, own = layer_of(name)
        names = self.model_tensors if layer is None else self.names_in_layer(layer)
        prefix = "" if layer is None else f"{self.layer_prefix}{layer}."
        if own in names:
            return prefix + names[own]
        module, _, suffix = own.rpartition(".")
        return f"{prefix}{names[module]}.{suffix}" if module in names else None

    def names_in_layer(self, layer: int) -> Mapping[str, str]:
        return self.layer_tensors

    @cached_property
    def layer_count(self) -> int:
        further = self.metadata.get("nextn_predict_layers", 0)
        if not 0 <= further < self.count("block_count"):
            raise unsupported("nextn_predict_layers", further)
        return self.count("block_count") - further

    @property
    def head_dim(self) -> int:
        stated = self.metadata.optional("attention.key_length", int)
        return stated or self.metadata.required("embedding_length", int) // self.count("attention.head_count")

    @property
    def norm_eps(self) -> float:
        return self.metadata.required(self.norm_eps_key, float)

    def count(self, key: str) -> int:
        return count_in(self.metadata, key)

    def in_layer(self, key: str, layer: int) -> Any:
        """The value of a key that may be a list, with an entry for each layer. None if there is no such key."""
        value = self.metadata.values.get(key)
        if not isinstance(value, list):
            return value
        if len(value) < self.layer_count:
            raise unsupported(key, value)
        return value[layer]

    def windows(self, period: int) -> dict[str, Any]:
        """The config's keys for sliding layers. Unless the file says otherwise, the last of every `period` is full."""
        key = "attention.sliding_window_pattern"
        layers = range(self.layer_count)
        window = self.metadata.optional("attention.sliding_window", int) or None
        if isinstance(self.metadata.values.get(key), list):
            slides = [self.in_layer(key, layer) for layer in layers]
        else:
            period = self.metadata.get(key, period)
            slides = [period == 0 or (layer + 1) % period for layer in layers]
        kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
        return {"sliding_window": window, "layer_types": kinds}

    def has(self, tensor: str) -> bool:
        return tensor in self._tensors

    def has_in_a_layer(self, *tensors: str) -> bool:
        return any(self.has(f"blk.{layer}.{tensor}") for layer in range(self.layer_count) for tensor in tensors)

    def rows_of(self, tensor: str) -> int:
        if not self.has(tensor):
            raise ValueError(f"it lists no tensor {tensor}")
        return self._tensors[tensor].shape[0]

    def take_factors(self, tensor: str) -> list[float]:
        """The values of a tensor that holds settings, and no weights."""
        factors = self._read_factors(tensor)
        del self._tensors[tensor]
        return factors


def settings_under(prefix: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that begin with the prefix, without it."""
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    return {key: shortest(value) if isinstance(value, float) else value for key, value in own.items()}


def shortest(value: float) -> float:
    """The number that the converter was given, before it rounded that to 32 bits."""
    if not abs(value) <= float(np.finfo(np.float32).max):
        raise ValueError(f"it has the number {value}")
    return float(str(np.float32(value)))


def count_in(metadata: Config, key: str) -> int:
    count = metadata.required(key, int)
    if not 0 < count <= _MAX_COUNT:
        raise unsupported(key, count)
    return count


def layer_of(tensor: str) -> tuple[int | None, str]:
    """The layer that a tensor belongs to, if any, and its name within that."""
    match = _IN_LAYER.fullmatch(tensor)
    return (int(match[1]), match[2]) if match else (None, tensor)


def share(part: int, whole: int) -> float:
    """A fraction that gives `part` again when it is multiplied by `whole` and rounded down."""
    fraction = part / whole
    return fraction if int(whole * fraction) == part else math.nextafter(fraction, math.inf)
