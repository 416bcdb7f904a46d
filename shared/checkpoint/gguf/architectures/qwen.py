"""Qwen2, Qwen2.5 and Qwen3."""

from typing import Any

from shardctl.shared.checkpoint.gguf.architecture import GgufArchitecture
from shardctl.shared.checkpoint.gguf.pooling import RANK, embedder_settings
from shardctl.shared.errors import ModelError


class Qwen2Gguf(GgufArchitecture):
    """The plain transformer. The converter drops any window."""

    name = "qwen2"
    model_type = "qwen2"


class Qwen3Gguf(GgufArchitecture):
    """The plain transformer, or with a `pooling_type` an embedder. Its family knows of the norms in attention."""

    name = "qwen3"
    model_type = "qwen3"
    spare_tensors = ("output.weight",)  # of an embedder

    def config(self) -> dict[str, Any]:
        pooling_type = self.metadata.optional("pooling_type", int)
        if pooling_type == RANK:
            raise ModelError("config.json describes a Qwen3 reranker, which is not supported. Use a cross-encoder.")
        return super().config() | (embedder_settings(pooling_type) if pooling_type else {})


class Qwen3MoeGguf(GgufArchitecture):
    """Qwen3 with experts, whose shares always add up to 1."""

    name = "qwen3moe"
    model_type = "qwen3_moe"

    def config(self) -> dict[str, Any]:
        return super().config() | {
            "num_experts": self.count("expert_count"),
            "num_experts_per_tok": self.count("expert_used_count"),
            "moe_intermediate_size": self.in_layer("expert_feed_forward_length", 0),
            "norm_topk_prob": self.metadata.get("expert_weights_norm", True),
        }
