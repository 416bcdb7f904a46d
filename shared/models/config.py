"""Reads a checkpoint's config.json. A feature that is not implemented is refused by name, never ignored."""

import math
from collections.abc import Callable
from typing import Any

import msgspec

from shardctl.shared.errors import ModelError
from shardctl.shared.models.architecture import Architecture

Config = dict[str, Any]

# Run by mlx-lm's own classes alone. Each is here because a test shows that a split of it equals the whole.
MLX_FAMILIES: tuple[str, ...] = (
    *("cohere", "cohere2", "ernie4_5", "exaone4", "gemma", "glm4", "granite", "helium", "internlm3", "mimo"),
    *("nemotron", "olmo2", "olmo3", "seed_oss", "smollm3", "stablelm", "starcoder2"),
)
_TIED_UNLESS_STATED = ("cohere", "cohere2", "ernie4_5", "gemma", "smollm3", "starcoder2")

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_MUST_BE_OFF = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "mlp_only_layers",
    "dual_chunk_attention_config",
    "rope_traditional",
    "rope_interleaved",
)
_YARN_TURNS = {"beta_slow": 1.0, "beta_fast": 32.0}


def _llama(config: Config) -> Config:
    biased = config.get("attention_bias") or False
    return {"qkv_bias": biased, "output_bias": biased, "mlp_bias": config.get("mlp_bias") or False}


def _mistral(config: Config) -> Config:
    return _windows(config, lambda _: True)


def _mixtral(config: Config) -> Config:
    experts = {"count": config["num_local_experts"], "active": config["num_experts_per_tok"]}
    return _mistral(config) | {"experts": experts}


def _qwen_windows(config: Config, first: int) -> Config:
    return _windows(config, lambda layer: layer >= first) if config.get("use_sliding_window") else {}


def _qwen2(config: Config) -> Config:
    return _qwen_windows(config, config.get("max_window_layers", 28)) | {"qkv_bias": True}


def _qwen3(config: Config) -> Config:
    return _qwen2(config) | _llama(config) | {"qk_norm": True}


def _qwen3_moe(config: Config) -> Config:
    if config.get("decoder_sparse_step", 1) != 1:
        raise _unsupported("decoder_sparse_step", config["decoder_sparse_step"])
    experts = {
        "count": config.get("num_local_experts") or config["num_experts"],
        "active": config["num_experts_per_tok"],
        "normalised": config.get("norm_topk_prob") or False,
    }
    own = {"qk_norm": True, "experts": experts, "mlp": config["moe_intermediate_size"]}
    return _llama(config) | _qwen_windows(config, 0) | own


def _gemma3(config: Config) -> Config:
    pattern = config.get("sliding_window_pattern") or config.get("_sliding_window_pattern") or 6
    local = (config.get("rope_parameters") or {}).get("sliding_attention") or {}
    own = {
        "qk_norm": True,
        "output_norms": True,
        "gain_offset": 1.0,
        "embedding_scale": math.sqrt(config["hidden_size"]),
        "score_divisor": config["query_pre_attn_scalar"],
        "sliding_rope": _rope(config, {"rope_theta": config["rope_local_base_freq"]} | local),
    }
    return _llama(config) | _windows(config, lambda layer: (layer + 1) % pattern != 0) | own


# What sets each family apart, and what transformers assumes where its config is silent.
_FAMILIES: dict[str, tuple[Callable[[Config], Config], Config]] = {
    "llama": (_llama, {"max_position_embeddings": 2048}),
    "mistral": (_mistral, {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131_072}),
    "qwen2": (_qwen2, {"sliding_window": 4096}),
    "qwen3": (_qwen3, {"sliding_window": 4096, "head_dim": 128}),
    "phi3": (_mistral, {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}),
    "gemma3_text": (
        _gemma3,
        {
            "vocab_size": 262_208,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131_072,
            "tie_word_embeddings": True,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
    ),
    "mixtral": (_mixtral, {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_key_value_heads": 8}),
    "qwen3_moe": (_qwen3_moe, {"sliding_window": 4096, "num_key_value_heads": 4}),
}
FAMILIES = tuple(_FAMILIES)


def text_config(config: Config) -> Config:
    """The language model's own settings, with its family's defaults. Gemma 3 from 4B up nests them."""
    nested = config.get("text_config")
    if config.get("model_type") == "gemma3" and isinstance(nested, dict):
        config = {key: value for key, value in config.items() if key != "text_config"} | nested
        config["model_type"] = "gemma3_text"
    family = config.get("model_type")
    return (_FAMILIES[family][1] if isinstance(family, str) and family in FAMILIES else {}) | config


def parse_config(config: Config) -> Architecture:
    """Of one of MLX_FAMILIES, only the sizes are read."""
    config = text_config(config)
    family = config.get("model_type")
    if family not in FAMILIES + MLX_FAMILIES:
        raise ModelError(
            f"The architecture {family!r} is not supported. Supported: {', '.join(FAMILIES)}; and by mlx workers, "
            f"{', '.join(MLX_FAMILIES)}."
        )
    try:
        _check_quantisation(config)
        fields = _sizes(config)
        if family in FAMILIES:
            fields |= _common_features(config) | _FAMILIES[family][0](config)
        return msgspec.convert(fields, Architecture)
    except KeyError as missing:
        raise ModelError(f"config.json has no {missing}.") from None
    except (msgspec.ValidationError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ModelError(f"config.json is not valid: {error}.") from None


def stated_rope(config: Config) -> Config:
    """Spelt `rope_parameters`, which Gemma nests by kind of layer, or `rope_scaling`, which a user may have added."""
    stated: Config = config.get("rope_parameters") or {}
    stated = stated.get("full_attention") or stated
    if scaling := config.get("rope_scaling"):
        stated = stated | {"rope_type": None} | scaling
    return {key: value for key, value in stated.items() if value is not None}


def _sizes(config: Config) -> Config:
    heads = config["num_attention_heads"]
    return {
        "family": config["model_type"],
        "layers": config["num_hidden_layers"],
        "hidden": config["hidden_size"],
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
        "mlp": config["intermediate_size"],
        "vocabulary": config["vocab_size"],
        "max_context": config.get("max_position_embeddings", 32_768),
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope": {"theta": 10_000.0},
        "tied_head": config.get("tie_word_embeddings", config["model_type"] in _TIED_UNLESS_STATED),
    }


def _common_features(config: Config) -> Config:
    for key in _MUST_BE_OFF:
        if config.get(key):
            raise _unsupported(key, config[key])
    key = "hidden_activation" if config["model_type"] == "gemma3_text" else "hidden_act"
    activation = config.get(key) or "silu"
    if activation not in _ACTIVATIONS:
        raise _unsupported(key, activation)
    rope = _rope(config, {"rope_theta": config.get("rope_theta", 10_000.0)} | stated_rope(config))
    features: Config = {"activation": _ACTIVATIONS[activation], "rope": rope}
    if rope["kind"] == "yarn":  # publishers tell users to add the scaling, and leave the limit as it was
        stretched = int(rope["factor"] * rope["original_context"])
        features["max_context"] = max(config.get("max_position_embeddings", 0), stretched)
    return features


def _windows(config: Config, slides: Callable[[int], bool]) -> Config:
    if config.get("sliding_window") is None:
        return {}
    layers = range(config["num_hidden_layers"])
    kinds = config.get("layer_types") or ["sliding_attention" if slides(i) else "full_attention" for i in layers]
    if len(kinds) != len(layers) or set(kinds) - {"sliding_attention", "full_attention"}:
        raise _unsupported("layer_types", kinds)
    sliding = [layer for layer in layers if kinds[layer] == "sliding_attention"]
    return {"sliding_layers": sliding, "window": config["sliding_window"]}


def _rope(config: Config, given: Config) -> Config:
    kind = given.get("rope_type") or given.get("type") or "default"
    if config["model_type"] == "phi3" and kind in ("su", "yarn"):  # its earlier names there
        kind = "longrope"
    share = given.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1.0
    if share != 1 and config["model_type"] != "phi3":
        raise _unsupported("partial_rotary_factor", share)
    fields = {"theta": given["rope_theta"], "kind": kind, "share": share}
    match kind:
        case "default" | "dynamic":  # the latter differs only past the model's limit
            return fields | {"kind": "default"}
        case "linear":
            return fields | {"factor": given["factor"]}
        case "llama3":
            bounds = {key: given[key] for key in ("factor", "low_freq_factor", "high_freq_factor")}
            return fields | bounds | {"original_context": given["original_max_position_embeddings"]}
        case "yarn":
            return fields | _yarn(config, given)
        case "longrope":
            return fields | _longrope(config, given)
    raise ModelError(f"config.json asks for {kind!r} rope scaling, which is not supported.")


def _yarn(config: Config, given: Config) -> Config:
    for key, usual in (("mscale", None), ("mscale_all_dim", None), ("truncate", True)):
        if given.get(key, usual) != usual:
            raise _unsupported(f"the rope's {key}", given[key])
    original = given.get("original_max_position_embeddings") or config["max_position_embeddings"]
    factor, turns = given.get("factor") or config["max_position_embeddings"] / original, _YARN_TURNS | given
    return {
        "factor": factor,
        "low_freq_factor": turns["beta_slow"],
        "high_freq_factor": turns["beta_fast"],
        "original_context": original,
        "magnitude": given.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1))),
    }


def _longrope(config: Config, given: Config) -> Config:
    for key in ("short_mscale", "long_mscale"):
        if key in given:
            raise _unsupported(f"the rope's {key}", given[key])
    original = config.get("original_max_position_embeddings") or given["original_max_position_embeddings"]
    factor = max(given.get("factor") or config["max_position_embeddings"] / original, 1)
    return {
        "original_context": original,
        "short_factors": given["short_factor"],
        "long_factors": given["long_factor"],
        "magnitude": given.get("attention_factor", math.sqrt(1 + math.log(factor) / math.log(original))),
    }


def _check_quantisation(config: Config) -> None:
    """MLX writes `quantization`, with settings for single modules by their path, and a copy under the other name."""
    settings = config.get("quantization") or config.get("quantization_config") or {}
    if method := settings.get("quant_method") or (settings and "bits" not in settings and "an unknown method"):
        raise ModelError(
            f"The weights are quantised with {method}, which is not supported. Use the original checkpoint with "
            "--dtype q4 or q8, or a 4- or 8-bit MLX one."
        )
    for each in (settings, *(value for value in settings.values() if isinstance(value, dict))):
        if each.get("mode", "affine") != "affine":
            raise _unsupported("the quantization mode", each["mode"])
        if each.get("bits", 4) not in (4, 8):
            raise _unsupported("the quantization bits", each["bits"])


def _unsupported(key: str, value: object) -> ModelError:
    return ModelError(f"config.json sets {key} to {value!r:.80}, which is not supported.")
