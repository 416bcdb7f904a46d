"""OpenAI's gpt-oss."""

from typing import Any

from shardctl.shared.checkpoint.gguf.architecture import GgufArchitecture


class GptOssGguf(GgufArchitecture):
    """Its experts' gate and up are parted, and not transposed. The converter drops the activation's limit."""

    name = "gpt-oss"
    model_type = "gpt_oss"
    layer_tensors = GgufArchitecture.layer_tensors | {
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
        "ffn_gate_exps": "mlp.experts.gate_proj",
        "ffn_up_exps": "mlp.experts.up_proj",
        "ffn_down_exps": "mlp.experts.down_proj",
    }
    del layer_tensors["ffn_gate_up_exps"]  # the family would take its rows for interleaved

    def config(self) -> dict[str, Any]:
        return super().config() | {
            "num_local_experts": self.count("expert_count"),
            "num_experts_per_tok": self.count("expert_used_count"),
            "intermediate_size": self.in_layer("expert_feed_forward_length", 0),
            **self.windows(period=2),
        }

    def rope_scaling(self) -> dict[str, Any]:
        """Older files do not say that its yarn is not truncated."""
        return {"truncate": False} | super().rope_scaling()
