"""Mixtral."""

from shardctl.shared.models.blocks import Experts
from shardctl.shared.models.families.mistral import Mistral
from shardctl.shared.models.family import Family


def _expert_names(role: str, published: str, usual: str) -> tuple[str, ...]:
    """As published, as MLX stacks them, and as other families call them."""
    return (
        f"block_sparse_moe.experts.{{expert}}.{published}",
        f"block_sparse_moe.switch_mlp.{usual}",
        *Family.layer_tensors[role],
    )


class Mixtral(Mistral):
    """Mistral with experts."""

    model_types = ("mixtral",)
    defaults = Family.defaults | {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }
    layer_tensors = Family.layer_tensors | {
        "router": ("block_sparse_moe.gate", "mlp.gate"),
        "expert_gate": _expert_names("expert_gate", "w1", "gate_proj"),
        "expert_up": _expert_names("expert_up", "w3", "up_proj"),
        "expert_down": _expert_names("expert_down", "w2", "down_proj"),
    }

    def feed_forward(self, index: int) -> Experts:
        return Experts(
            count=self.config.required("num_local_experts", int),
            active=self.config.required("num_experts_per_tok", int),
            width=self.config.required("intermediate_size", int),
            activation=self.activation(),
        )
