"""A model's architecture as data, read from its config.json."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from shardctl.shared.errors import ModelError

FAMILIES = ("llama",)


class Rope(Struct, frozen=True):
    """Rotary position embedding. The fields after `kind` describe how it is stretched to a longer context."""

    theta: float
    kind: Literal["default", "linear", "llama3"] = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_context: int = 0


class Architecture(Struct, frozen=True):
    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocabulary: int
    max_context: int
    norm_eps: float
    rope: Rope
    tied_head: bool

    def __post_init__(self) -> None:
        sizes = ("layers", "hidden", "heads", "kv_heads", "head_dim", "mlp", "vocabulary", "max_context")
        for size in sizes:
            if getattr(self, size) < 1:
                raise ValueError(f"its size `{size}` is {getattr(self, size)}")
        if self.heads % self.kv_heads:
            raise ValueError(f"its {self.heads} attention heads do not divide among {self.kv_heads} key-value heads")


def parse_config(config: dict[str, Any]) -> Architecture:
    """Describe a checkpoint's config. A feature that is not implemented is refused by name, never ignored."""
    family = config.get("model_type")
    if family not in FAMILIES:
        raise ModelError(f"The architecture {family!r} is not supported. Supported: {', '.join(FAMILIES)}.")
    _refuse_missing_features(config)
    try:
        heads = config["num_attention_heads"]
        fields = {
            "family": family,
            "layers": config["num_hidden_layers"],
            "hidden": config["hidden_size"],
            "heads": heads,
            "kv_heads": config.get("num_key_value_heads") or heads,
            "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
            "mlp": config["intermediate_size"],
            "vocabulary": config["vocab_size"],
            "max_context": config.get("max_position_embeddings", 2048),
            "norm_eps": config.get("rms_norm_eps", 1e-6),
            "rope": _rope_fields(config),
            "tied_head": config.get("tie_word_embeddings", False),
        }
        return msgspec.convert(fields, Architecture)
    except KeyError as missing:
        raise ModelError(f"config.json has no {missing}.") from None
    except (msgspec.ValidationError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ModelError(f"config.json is not valid: {error}.") from None


def _refuse_missing_features(config: dict[str, Any]) -> None:
    implemented = {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "partial_rotary_factor": 1.0,
        "quantization": None,
        "quantization_config": None,
    }
    for key, value in implemented.items():
        if config.get(key) not in (None, value):
            raise ModelError(f"config.json sets {key} to {config[key]!r}, which is not supported.")


def _rope_fields(config: dict[str, Any]) -> dict[str, Any]:
    """Configs spell this as `rope_parameters`, or as `rope_theta` beside `rope_scaling`."""
    given = {"rope_theta": config.get("rope_theta", 10_000.0)}
    given |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind = given.get("rope_type") or given.get("type") or "default"
    if kind not in ("default", "linear", "llama3"):
        raise ModelError(f"config.json asks for {kind!r} rope scaling, which is not supported.")
    if given.get("partial_rotary_factor", 1.0) != 1.0:
        raise ModelError("config.json sets partial_rotary_factor, which is not supported.")
    fields = {"theta": given["rope_theta"], "kind": kind}
    if kind != "default":
        fields["factor"] = given["factor"]
    if kind == "llama3":
        fields["low_freq_factor"] = given["low_freq_factor"]
        fields["high_freq_factor"] = given["high_freq_factor"]
        fields["original_context"] = given["original_max_position_embeddings"]
    return fields
