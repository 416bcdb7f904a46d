"""DeepSeek V3, V3.1 and R1, and Kimi K2."""

import math
from typing import ClassVar

from msgspec.structs import replace

from shardctl.shared.models.blocks import LatentAttention
from shardctl.shared.models.families.glm4_moe import Glm4Moe
from shardctl.shared.models.family import Family
from shardctl.shared.models.rope_config import yarn_mscale


class DeepseekV3(Glm4Moe):
    """Latent attention, with the same experts as GLM."""

    model_types = ("deepseek_v3",)
    other_types: ClassVar[tuple[str, ...]] = ("kimi_k2",)
    defaults = Family.defaults | {
        "first_k_dense_replace": 3,
        "kv_lora_rank": 512,
        "max_position_embeddings": 4096,
        "moe_intermediate_size": 2048,
        "n_group": 8,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "num_experts_per_tok": 8,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "rope_interleave": True,
        "routed_scaling_factor": 2.5,
        "topk_group": 4,
        "v_head_dim": 128,
    }
    has_partial_rope = False
    # MLX and GGUF store `key_up` and `value_up` apart, and the former as engines take it.
    layer_tensors = Glm4Moe.layer_tensors | {
        "latent": ("self_attn.kv_a_proj_with_mqa",),
        "latent_norm": ("self_attn.kv_a_layernorm",),
        "query_down": ("self_attn.q_a_proj",),
        "query_latent_norm": ("self_attn.q_a_layernorm",),
        "query_up": ("self_attn.q_b_proj",),
        "key_up": ("self_attn.kv_b_proj", "self_attn.embed_q"),
        "value_up": ("self_attn.kv_b_proj", "self_attn.unembed_out"),
    }
    transposed_tensors = ("self_attn.embed_q.weight",)

    def mixer(self, index: int) -> LatentAttention:
        config = self.config
        nope_dim = config.required("qk_nope_head_dim", int)
        rope_dim = config.required("qk_rope_head_dim", int)
        rope = replace(self.rope(), interleaved=config.flag("rope_interleave"))
        sharpening = yarn_mscale(rope.factor, self.rope_settings().get("mscale_all_dim", 0))
        return LatentAttention(
            heads=config.required("num_attention_heads", int),
            latent_dim=config.required("kv_lora_rank", int),
            nope_dim=nope_dim,
            rope_dim=rope_dim,
            value_dim=config.required("v_head_dim", int),
            rope=rope,
            scale=sharpening**2 / math.sqrt(nope_dim + rope_dim),
            query_rank=config.optional("q_lora_rank", int),
            bias=config.flag("attention_bias"),
        )
