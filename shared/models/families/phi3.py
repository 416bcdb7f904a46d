"""Phi-3, Phi-3.5-mini and Phi-4-mini."""

from typing import Any

from shardctl.shared.models.families.mistral import Mistral
from shardctl.shared.models.family import Family
from shardctl.shared.models.rope_config import rope_kind


class Phi3(Mistral):
    """Mistral with fused projections, longrope, and a rope that may cover only part of each head."""

    model_types = ("phi3",)
    defaults = Family.defaults | {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}
    has_partial_rope = True

    def rope_settings(self) -> dict[str, Any]:
        settings = super().rope_settings()
        if rope_kind(settings) in ("su", "yarn"):  # what early configs call longrope
            settings["rope_type"] = "longrope"
        return settings
