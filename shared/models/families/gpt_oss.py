"""OpenAI's gpt-oss."""

from typing import Any

from msgspec.structs import replace

from shardctl.shared.models.blocks import Attention, ClampedSwiglu, Experts
from shardctl.shared.models.families.llama import Llama
from shardctl.shared.models.family import Family
from shardctl.shared.models.rope_config import stated_rope

_DEFAULT_SCALING = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


class GptOss(Llama):
    """Attention with sinks, of which every other layer slides, and experts with biases and a clamped activation."""

    model_types = ("gpt_oss",)
    defaults = Family.defaults | {
        "attention_bias": True,
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "num_experts_per_tok": 4,
        "num_key_value_heads": 8,
        "num_local_experts": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
        "sliding_window": 128,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    }
    layer_tensors = Family.layer_tensors | {
        "sinks": ("self_attn.sinks",),
        "router": ("mlp.router",),
        "expert_gate": ("mlp.experts.gate_up_proj", "mlp.experts.gate_proj"),
        "expert_up": ("mlp.experts.gate_up_proj", "mlp.experts.up_proj"),
        "expert_down": ("mlp.experts.down_proj",),
    }
    interleaved_modules = ("mlp.experts.gate_up_proj",)
    transposed_tensors = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), sinks=True)

    def window(self, index: int) -> int | None:
        return self.stated_window(index, slides_by_default=index % 2 == 0)

    def rope_settings(self) -> dict[str, Any]:
        return super().rope_settings() | ({} if stated_rope(self.config) else _DEFAULT_SCALING)

    def feed_forward(self, index: int) -> Experts:
        config = self.config
        return Experts(
            count=config.optional("num_experts", int) or config.required("num_local_experts", int),
            active=config.required("num_experts_per_tok", int),
            width=config.required("intermediate_size", int),
            bias=True,
            clamped=ClampedSwiglu(config.required("swiglu_alpha", float), config.required("swiglu_limit", float)),
        )
