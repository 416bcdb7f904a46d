"""Reads a rotary embedding from a config, in either of its spellings."""

import math
from typing import Any

from msgspec.structs import replace

from shardctl.shared.errors import ModelError
from shardctl.shared.models.config import Config, unsupported
from shardctl.shared.models.rope import Rope


def stated_rope(config: Config) -> dict[str, Any]:
    """The settings under `rope_parameters`, overruled by any `rope_scaling`, which a user may have added."""
    stated = config.section("rope_parameters")
    stated = stated.get("full_attention") or stated  # some families nest them by kind of layer
    if scaling := config.section("rope_scaling"):
        stated = stated | {"rope_type": None} | scaling
    return {key: value for key, value in stated.items() if value is not None}


def rope_kind(settings: dict[str, Any]) -> str:
    return str(settings.get("rope_type") or settings.get("type") or "default")


def read_rope(config: Config, settings: dict[str, Any]) -> Rope:
    """`settings` are the rope's own, with its `rope_theta`."""
    given = Config(settings)
    share = given.optional("partial_rotary_factor", float) or config.optional("partial_rotary_factor", float)
    plain = Rope(theta=given.required("rope_theta", float), share=share or 1.0)
    match kind := rope_kind(settings):
        case "default" | "dynamic":  # the latter differs only past the model's limit
            return plain
        case "linear":
            return replace(plain, kind="linear", factor=given.required("factor", float))
        case "proportional":
            return replace(plain, kind="linear", factor=given.get("factor", 1.0), share=1.0, turning=plain.share)
        case "llama3":
            return _llama3(plain, given)
        case "yarn":
            return _yarn(plain, given, config)
        case "longrope":
            return _longrope(plain, given, config)
    raise ModelError(f"config.json asks for {kind!r} rope scaling, which is not supported.")


def _llama3(plain: Rope, given: Config) -> Rope:
    return replace(
        plain,
        kind="llama3",
        factor=given.required("factor", float),
        low_freq_factor=given.required("low_freq_factor", float),
        high_freq_factor=given.required("high_freq_factor", float),
        original_context=given.required("original_max_position_embeddings", int),
    )


def _yarn(plain: Rope, given: Config, config: Config) -> Rope:
    limit = config.required("max_position_embeddings", int)
    original = given.optional("original_max_position_embeddings", int) or limit
    factor = given.optional("factor", float) or limit / original
    own, of_all = given.optional("mscale", float), given.optional("mscale_all_dim", float)
    magnitude = yarn_mscale(factor, own) / yarn_mscale(factor, of_all) if own and of_all else yarn_mscale(factor)
    return replace(
        plain,
        kind="yarn",
        factor=factor,
        low_freq_factor=given.get("beta_slow", 1.0),
        high_freq_factor=given.get("beta_fast", 32.0),
        original_context=original,
        magnitude=given.get("attention_factor", magnitude),
        truncated=given.get("truncate", True),
    )


def yarn_mscale(factor: float, strength: float = 1.0) -> float:
    """By how much yarn sharpens attention, to make up for a context that is `factor` times as long."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _longrope(plain: Rope, given: Config, config: Config) -> Rope:
    _refuse_others(given, short_mscale=None, long_mscale=None)
    key = "original_max_position_embeddings"
    original = config.optional(key, int) or given.required(key, int)
    factor = given.optional("factor", float) or config.required("max_position_embeddings", int) / original
    return replace(
        plain,
        kind="longrope",
        original_context=original,
        short_factors=given.required("short_factor", tuple[float, ...]),
        long_factors=given.required("long_factor", tuple[float, ...]),
        magnitude=given.get("attention_factor", math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))),
    )


def _refuse_others(given: Config, **supported: object) -> None:
    for key, value in supported.items():
        if given.values.get(key, value) != value:
            raise unsupported(f"the rope's {key}", given.values[key])
