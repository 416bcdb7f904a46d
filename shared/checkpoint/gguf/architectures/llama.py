"""Llama, Mistral, Mixtral and Granite."""

from typing import Any

from shardctl.shared.checkpoint.gguf.architecture import GgufArchitecture


class LlamaGguf(GgufArchitecture):
    """Also Mistral, whose window the converter drops, and Mixtral. The rows of queries and keys are permuted."""

    name = "llama"
    model_type = "llama"

    def config(self) -> dict[str, Any]:
        config = super().config() | {"gguf_interleaved_rope": True, "mlp_bias": self.has_in_a_layer("ffn_down.bias")}
        if self.metadata.flag("expert_count"):
            config["model_type"] = "mixtral"
            config["num_local_experts"] = self.count("expert_count")
            config["num_experts_per_tok"] = self.count("expert_used_count")
        return config

    def rope_scaling(self) -> dict[str, Any]:
        """Llama 3's scaling is stored as a factor for each pair, which is longrope with one set of factors."""
        scaling = super().rope_scaling()
        if scaling["rope_type"] != "default" or not self.has("rope_freqs.weight"):
            return scaling
        factors = self.take_factors("rope_freqs.weight")
        return {
            "rope_type": "longrope",
            "short_factor": factors,
            "long_factor": factors,
            "original_max_position_embeddings": self.metadata.required("context_length", int),
            "attention_factor": 1.0,
        }


class GraniteGguf(LlamaGguf):
    """Llama with four scales, each of which is absent or 0 where it does not apply."""

    name = "granite"
    model_type = "granite"
    implemented = ("attention.scale",)

    def check(self) -> None:
        super().check()
        self.metadata.require_value("expert_count", 0)
        self.metadata.require_value("rope.scaling.finetuned", True)  # here it says whether there is a rope at all

    def config(self) -> dict[str, Any]:
        metadata = self.metadata
        return super().config() | {
            "attention_multiplier": metadata.optional("attention.scale", float) or self.head_dim**-0.5,
            "embedding_multiplier": metadata.optional("embedding_scale", float) or 1.0,
            "residual_multiplier": metadata.optional("residual_scale", float) or 1.0,
            "logits_scaling": metadata.optional("logit_scale", float) or 1.0,
        }
