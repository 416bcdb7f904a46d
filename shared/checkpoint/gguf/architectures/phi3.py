"""Phi-3, Phi-3.5-mini and Phi-4-mini."""

from typing import Any

from shardctl.shared.checkpoint.gguf.architecture import GgufArchitecture


class Phi3Gguf(GgufArchitecture):
    """Its `ffn_up` holds the gate too, and longrope's factors are tensors."""

    name = "phi3"
    model_type = "phi3"
    layer_tensors = GgufArchitecture.layer_tensors | {"ffn_up": "mlp.gate_up_proj"}

    def config(self) -> dict[str, Any]:
        return super().config() | {"sliding_window": self.metadata.optional("attention.sliding_window", int) or None}

    def rope_scaling(self) -> dict[str, Any]:
        if not (self.has("rope_factors_short.weight") and self.has("rope_factors_long.weight")):
            return super().rope_scaling()
        return {
            "rope_type": "longrope",
            "short_factor": self.take_factors("rope_factors_short.weight"),
            "long_factor": self.take_factors("rope_factors_long.weight"),
            "original_max_position_embeddings": self.metadata.required("rope.scaling.original_context_length", int),
            "attention_factor": self.metadata.optional("rope.scaling.attn_factor", float),
        }
