"""The language model of Qwen3.5 with experts, such as Qwen3.5-35B-A3B."""

from shardctl.shared.models.blocks import Experts, Mlp
from shardctl.shared.models.families.qwen3_5 import Qwen35


class Qwen35Moe(Qwen35):
    """Qwen3.5 with experts in every layer, beside a shared one that has a gate."""

    model_types = ("qwen3_5_moe_text",)
    multimodal_type = "qwen3_5_moe"
    other_types = ("qwen3_5_moe",)
    defaults = Qwen35.defaults | {
        "moe_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 2,
        "shared_expert_intermediate_size": 512,
    }
    layer_tensors = Qwen35.layer_tensors | {
        "shared_gate": ("mlp.shared_expert.gate_proj",),
        "shared_up": ("mlp.shared_expert.up_proj",),
        "shared_down": ("mlp.shared_expert.down_proj",),
        "shared_router": ("mlp.shared_expert_gate",),
    }

    def feed_forward(self, index: int) -> Experts:
        config = self.config
        return Experts(
            count=config.required("num_experts", int),
            active=config.required("num_experts_per_tok", int),
            width=config.required("moe_intermediate_size", int),
            shared=Mlp(config.required("shared_expert_intermediate_size", int)),
            shared_router=True,
        )
