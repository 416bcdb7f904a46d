"""Puts a config as mlx-lm's classes expect it. They ignore what they do not know, so that is refused here by name."""

import dataclasses
import importlib
import math
from typing import Any

from shardctl.shared.errors import ModelError
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.blocks import Attention
from shardctl.shared.models.config import Config
from shardctl.shared.models.rope_config import rope_kind, stated_rope
from shardctl.shared.models.spec import Model

# Each class has its activation built in. Unless it is named here, that is SiLU.
_GELU = ("gelu", "gelu_tanh", "gelu_pytorch_tanh")
_ACTIVATIONS = {"gemma": _GELU, "starcoder2": _GELU, "nemotron": ("relu2",)}
# What mlx-lm reads of each rope scaling that it can apply to a batch.
_SCALINGS = {
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
    "yarn": {"factor", "beta_fast", "beta_slow", "original_max_position_embeddings"},
}


Settings = dict[str, Any]


def model_class(model: Model, config: Config) -> tuple[Any, Settings]:
    """mlx-lm's file for the family, and the settings for its `ModelArgs`."""
    architecture = model.architecture
    family = architecture.family
    try:
        classes = importlib.import_module(f"mlx_lm.models.{family}")
    except ModuleNotFoundError:
        raise ModelError(f"mlx-lm has no {family}. Upgrade it.") from None
    settings = config.values | _rope(family, config) | _sizes(architecture)
    if settings.get("hidden_act", "silu") not in _ACTIVATIONS.get(family, ("silu", "swish")):
        raise _refusal(family, "hidden_act", settings["hidden_act"])
    known = {field.name for field in dataclasses.fields(classes.ModelArgs)}
    for key, assumed in _assumptions(architecture).items():
        if key not in known and settings.get(key) not in (None, assumed):
            raise _refusal(family, key, settings[key])
    return classes, settings


def check_windows(model: Model, config: Config, windows: list[int]) -> None:
    """That mlx-lm's window for each layer is the config's, as far as the context can tell them apart."""
    stated = config.values.get("use_sliding_window", True) and config.values.get("sliding_window")
    window = min(stated or model.context, model.context)
    kinds = config.values.get("layer_types")
    if kinds:
        agree = windows == [window if kind == "sliding_attention" else model.context for kind in kinds]
    else:
        agree = window in windows
    if not agree:
        raise ModelError(
            f"config.json sets sliding_window to {stated}, which mlx-lm does not apply to the same layers of a "
            f"{model.architecture.family}. Use --context {min(window, *windows)} or less."
        )


def _attention(architecture: Architecture) -> Attention:
    mixer = architecture.layers[0].mixer
    assert isinstance(mixer, Attention)
    return mixer


def _sizes(architecture: Architecture) -> Settings:
    attention = _attention(architecture)
    return {
        "head_dim": attention.head_dim,
        "num_key_value_heads": attention.kv_heads,
        "tie_word_embeddings": architecture.tied_head,
    }


def _assumptions(architecture: Architecture) -> Settings:
    """What a class does about each of these if it has no such setting."""
    return {
        "head_dim": architecture.hidden // _attention(architecture).heads,
        "attention_bias": False,
        "mlp_bias": False,
        "rope_scaling": None,
        "partial_rotary_factor": 1,
        "clip_qkv": None,
        "use_bidirectional_attention": False,
    }


def _rope(family: str, config: Config) -> Settings:
    """In the older spelling, which is the only one that most classes read."""
    stated = stated_rope(config)
    sliding = config.section("rope_parameters").get("sliding_attention")
    settings = {key: stated.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in stated}
    if sliding and sliding != {"rope_type": "default"} | settings:
        raise _refusal(family, "rope_parameters.sliding_attention", sliding)
    return settings | {"rope_scaling": _scaling(family, stated)}


def _scaling(family: str, stated: Settings) -> Settings | None:
    kind = rope_kind(stated)
    if kind in ("default", "dynamic"):  # the latter differs only past the model's limit
        return None
    if kind not in _SCALINGS:
        raise _refusal(family, "the rope_scaling's type", kind)
    for key in stated.keys() - _SCALINGS[kind] - {"rope_type", "type"}:
        is_usual = key == "attention_factor" and math.isclose(stated[key], 1 + 0.1 * math.log(stated.get("factor", 1)))
        if not is_usual:
            raise _refusal(family, f"the rope_scaling's {key}", stated[key])
    return stated | {"rope_type": kind, "type": kind}


def _refusal(family: str, key: str, value: object) -> ModelError:
    return ModelError(f"config.json sets {key} to {value!r:.80}, which the mlx engine cannot do for a {family}.")
