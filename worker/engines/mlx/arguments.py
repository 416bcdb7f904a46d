"""Puts a config as mlx-lm's classes expect it. They ignore what they do not know, so that is refused here by name."""

import dataclasses
import importlib
import math
from typing import Any

from shardctl.shared.errors import ModelError
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.config import FAMILIES, Config, stated_rope
from shardctl.shared.models.spec import Model

_FILES = {"mistral": "llama"}
# Each class has its activation built in. Unless it is named here, that is SiLU.
_GELU = ("gelu", "gelu_tanh", "gelu_pytorch_tanh")
_ACTIVATIONS = {"gemma": _GELU, "gemma3_text": _GELU, "starcoder2": _GELU, "nemotron": ("relu2",)}
# What mlx-lm reads of each rope scaling that it can apply to a batch.
_SCALINGS = {
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
    "yarn": {"factor", "beta_fast", "beta_slow", "original_max_position_embeddings"},
}


def model_class(model: Model, config: Config) -> tuple[Any, Config]:
    """mlx-lm's file for the family, and the settings for its `ModelArgs`."""
    a = model.architecture
    classes = importlib.import_module(f"mlx_lm.models.{_FILES.get(a.family, a.family)}")
    settings = (_described(a) if a.family in FAMILIES else config | _rope(a, config)) | _sizes(a)
    if settings.get("hidden_act", "silu") not in _ACTIVATIONS.get(a.family, ("silu", "swish")):
        raise _refusal(a, "hidden_act", settings["hidden_act"])
    known = {field.name for field in dataclasses.fields(classes.ModelArgs)}
    for key, assumed in _assumptions(a).items():
        if key not in known and settings.get(key) not in (None, assumed):
            raise _refusal(a, key, settings[key])
    return classes, settings


def check_windows(model: Model, config: Config, windows: list[int]) -> None:
    """That mlx-lm's window for each layer is the config's, as far as the context can tell them apart."""
    stated = config.get("use_sliding_window", True) and config.get("sliding_window")
    window, kinds = min(stated or model.context, model.context), config.get("layer_types")
    if kinds:
        agree = windows == [window if kind == "sliding_attention" else model.context for kind in kinds]
    else:
        agree = window in windows
    if not agree:
        raise ModelError(
            f"config.json sets sliding_window to {stated}, which mlx-lm does not apply to the same layers of a "
            f"{model.architecture.family}. Use --context {min(window, *windows)} or less."
        )


def _sizes(a: Architecture) -> Config:
    return {"head_dim": a.head_dim, "num_key_value_heads": a.kv_heads, "tie_word_embeddings": a.tied_head}


def _described(a: Architecture) -> Config:
    """Without rope scaling and windows, which the engine applies itself for these families."""
    settings = {
        "model_type": a.family,
        "num_hidden_layers": a.layer_count,
        "hidden_size": a.hidden,
        "num_attention_heads": a.heads,
        "intermediate_size": a.mlp,
        "vocab_size": a.vocabulary,
        "max_position_embeddings": a.max_context,
        "rms_norm_eps": a.norm_eps,
        "rope_theta": a.rope.theta,
        "hidden_act": a.activation,
        "attention_bias": a.output_bias,
        "mlp_bias": a.mlp_bias,
        "query_pre_attn_scalar": a.score_divisor or a.head_dim,
    }
    if a.experts:
        settings |= {
            "num_experts": a.experts.count,
            "num_local_experts": a.experts.count,
            "num_experts_per_tok": a.experts.active,
            "norm_topk_prob": a.experts.normalised,
            "moe_intermediate_size": a.mlp,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
        }
    return settings


def _assumptions(a: Architecture) -> Config:
    """What a class does about each of these if it has no such setting."""
    return {
        "head_dim": a.hidden // a.heads,
        "attention_bias": False,
        "mlp_bias": False,
        "rope_scaling": None,
        "partial_rotary_factor": 1,
        "clip_qkv": None,
        "use_bidirectional_attention": False,
    }


def _rope(a: Architecture, config: Config) -> Config:
    """In the older spelling, which is the only one that most classes read."""
    stated, sliding = stated_rope(config), (config.get("rope_parameters") or {}).get("sliding_attention")
    settings = {key: stated.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in stated}
    if sliding and sliding != {"rope_type": "default"} | settings:
        raise _refusal(a, "rope_parameters.sliding_attention", sliding)
    return settings | {"rope_scaling": _scaling(a, stated)}


def _scaling(a: Architecture, stated: Config) -> Config | None:
    kind = stated.get("rope_type") or stated.get("type") or "default"
    if kind in ("default", "dynamic"):  # the latter differs only past the model's limit
        return None
    if kind not in _SCALINGS:
        raise _refusal(a, "the rope_scaling's type", kind)
    for key in stated.keys() - _SCALINGS[kind] - {"rope_type", "type"}:
        is_usual = key == "attention_factor" and math.isclose(stated[key], 1 + 0.1 * math.log(stated.get("factor", 1)))
        if not is_usual:
            raise _refusal(a, f"the rope_scaling's {key}", stated[key])
    return stated | {"rope_type": kind, "type": kind}


def _refusal(a: Architecture, key: str, value: object) -> ModelError:
    return ModelError(f"config.json sets {key} to {value!r:.80}, which the mlx engine cannot do for a {a.family}.")
