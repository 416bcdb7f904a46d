"""GLM-4.5 and later, DeepSeek V3 and Kimi K2, which have the same experts."""

from typing import Any

from shardctl.shared.checkpoint.gguf.architecture import GgufArchitecture

_SIGMOID = 2  # as `expert_gating_func`


class Glm4MoeGguf(GgufArchitecture):
    """The plain transformer, with sigmoid routing after its first layers."""

    name = "glm4moe"
    model_type = "glm4_moe"
    layer_tensors = GgufArchitecture.layer_tensors | {
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
        "ffn_up_shexp": "mlp.shared_experts.up_proj",
        "ffn_down_shexp": "mlp.shared_experts.down_proj",
    }

    def check(self) -> None:
        """Some files do not name their routing. DeepSeek V2's, which is another, has no bias."""
        super().check()
        self.metadata.require_value("expert_gating_func", _SIGMOID)
        if self.has_in_a_layer("ffn_gate_inp.weight") and not self.has_in_a_layer("exp_probs_b.bias"):
            raise ValueError("its experts are chosen without a bias, as DeepSeek V2's are, which is not supported")

    def config(self) -> dict[str, Any]:
        metadata = self.metadata
        # The file's own count is 0 if the config had a list of dense layers.
        dense_layers = sum(self.has(f"blk.{layer}.ffn_down.weight") for layer in range(self.layer_count))
        config = super().config()
        config["use_qk_norm"] = self.has_in_a_layer("attn_q_norm.weight")
        config["first_k_dense_replace"] = dense_layers
        if dense_layers == self.layer_count:
            return config
        return config | {
            "n_routed_experts": self.count("expert_count"),
            "num_experts_per_tok": self.count("expert_used_count"),
            "moe_intermediate_size": self.in_layer("expert_feed_forward_length", dense_layers),
            "n_shared_experts": metadata.get("expert_shared_count", 0),
            "n_group": metadata.optional("expert_group_count", int) or 1,
            "topk_group": metadata.optional("expert_group_used_count", int) or 1,
            "norm_topk_prob": metadata.flag("expert_weights_norm"),
            "routed_scaling_factor": metadata.optional("expert_weights_scale", float) or 1.0,
        }


class Deepseek2Gguf(Glm4MoeGguf):
    """DeepSeek V3, Kimi K2 and GLM-4.7-Flash. Newer files hold `attn_kv_b` in two parts, with keys for their sizes."""

    name = "deepseek2"
    model_type = "deepseek_v3"
    layer_tensors = Glm4MoeGguf.layer_tensors | {
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
        "attn_k_b": "self_attn.embed_q",
        "attn_v_b": "self_attn.unembed_out",
    }
    spare_tensors = ("attn_k_b.weight", "attn_v_b.weight")  # some files have both forms

    def config(self) -> dict[str, Any]:
        metadata = self.metadata
        suffix = "_mla" if metadata.flag("attention.key_length_mla") else ""
        return super().config() | {
            "kv_lora_rank": metadata.required("attention.kv_lora_rank", int),
            "q_lora_rank": metadata.optional("attention.q_lora_rank", int) or None,
            "qk_nope_head_dim": metadata.required(f"attention.key_length{suffix}", int) - self.head_dim,
            "qk_rope_head_dim": self.head_dim,
            "v_head_dim": metadata.required(f"attention.value_length{suffix}", int),
            "rope_interleave": True,
        }

    @property
    def head_dim(self) -> int:
        """The rotated part alone, as in transformers."""
        return self.metadata.required("rope.dimension_count", int)

    def rope_scaling(self) -> dict[str, Any]:
        """The converter keeps a tenth of `mscale_all_dim`, and drops `mscale`, which published models set alike."""
        mscale = round(10 * self.metadata.get("rope.scaling.yarn_log_multiplier", 0.0), 6)
        return super().rope_scaling() | {"mscale": mscale, "mscale_all_dim": mscale}
