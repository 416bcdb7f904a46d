"""GLM-4.5, 4.6 and 4.7."""

from msgspec.structs import replace

from shardctl.shared.models.blocks import Attention, Experts, FeedForward, Mlp
from shardctl.shared.models.family import Family


class Glm4Moe(Family):
    """The plain transformer with a partial rope, and after its first layers the experts that DeepSeek V3 introduced.

    Those are scored by a sigmoid, chosen with a bias and by groups, and have a shared expert beside them.
    """

    model_types = ("glm4_moe",)
    defaults = Family.defaults | {
        "first_k_dense_replace": 1,
        "max_position_embeddings": 131_072,
        "moe_intermediate_size": 1408,
        "n_group": 1,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 1.0,
        "topk_group": 1,
    }
    has_partial_rope = True
    layer_tensors = Family.layer_tensors | {
        "choice_bias": ("mlp.gate.e_score_correction_bias",),
        "shared_gate": ("mlp.shared_experts.gate_proj",),
        "shared_up": ("mlp.shared_experts.up_proj",),
        "shared_down": ("mlp.shared_experts.down_proj",),
    }

    def check(self) -> None:
        super().check()
        self.config.require_value("moe_layer_freq", 1)
        self.config.require_value("scoring_func", "sigmoid")
        self.config.require_value("topk_method", "noaux_tc")

    def attention(self, index: int) -> Attention:
        config = self.config
        plain = super().attention(index)
        return replace(plain, qkv_bias=config.flag("attention_bias"), qk_norm=config.flag("use_qk_norm"))

    def feed_forward(self, index: int) -> FeedForward:
        return self.mlp() if self.is_dense(index) else self.experts()

    def is_dense(self, index: int) -> bool:
        return index < self.config.get("first_k_dense_replace", 0)

    def experts(self) -> Experts:
        config = self.config
        width = config.required("moe_intermediate_size", int)
        shared_width = width * config.get("n_shared_experts", 0)
        return Experts(
            count=config.optional("num_local_experts", int) or config.required("n_routed_experts", int),
            active=config.required("num_experts_per_tok", int),
            width=width,
            activation=self.activation(),
            normalised=config.flag("norm_topk_prob"),
            scoring="sigmoid",
            choice_bias=True,
            groups=config.get("n_group", 1),
            active_groups=config.get("topk_group", 1),
            scale=config.required("routed_scaling_factor", float),
            shared=Mlp(shared_width, self.activation()) if shared_width else None,
        )
