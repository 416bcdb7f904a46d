"""Qwen2, Qwen2.5 and Qwen3."""

from typing import Any

from shardctl.shared.checkpoint.gguf.architecture import GgufArchitecture


class Qwen2Gguf(GgufArchitecture):
    """The plain transformer. The converter drops any window."""

    name = "qwen2"
    model_type = "qwen2"


class Qwen3Gguf(GgufArchitecture):
    """The plain transformer. Its family knows of the norms on queries and keys."""

    name = "qwen3"
    model_type = "qwen3"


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
