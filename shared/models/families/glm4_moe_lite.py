"""GLM-4.7-Flash."""

from shardctl.shared.models.families.deepseek_v3 import DeepseekV3


class Glm4MoeLite(DeepseekV3):
    """DeepSeek V3 in other sizes. A list says which layers have experts, and by default all but the first do."""

    model_types = ("glm4_moe_lite",)
    other_types = ()
    defaults = DeepseekV3.defaults | {
        "first_k_dense_replace": 1,
        "max_position_embeddings": 202_752,
        "moe_intermediate_size": 1536,
        "n_group": 1,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 1.8,
        "topk_group": 1,
        "v_head_dim": 256,
    }

    def is_dense(self, index: int) -> bool:
        kind = self.stated_kind("mlp_layer_types", index, "dense", "sparse")
        return kind == "dense" if kind else index < self.config.get("first_k_dense_replace", 1)
