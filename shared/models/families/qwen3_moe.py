"""Qwen3 with experts, such as Qwen3-30B-A3B."""

from shardctl.shared.models.blocks import Experts
from shardctl.shared.models.families.qwen3 import Qwen3
from shardctl.shared.models.family import Family


class Qwen3Moe(Qwen3):
    """Qwen3 with experts in every layer. A window, if it is switched on, applies to every layer too."""

    model_types = ("qwen3_moe",)
    defaults = Family.defaults | {"sliding_window": 4096, "num_key_value_heads": 4}

    def check(self) -> None:
        super().check()
        self.config.require_value("decoder_sparse_step", 1)

    def window(self, index: int) -> int | None:
        if not self.config.flag("use_sliding_window"):
            return None
        return self.stated_window(index, slides_by_default=True)

    def feed_forward(self, index: int) -> Experts:
        config = self.config
        return Experts(
            count=config.optional("num_local_experts", int) or config.required("num_experts", int),
            active=config.required("num_experts_per_tok", int),
            width=config.required("moe_intermediate_size", int),
            activation=self.activation(),
            normalised=config.flag("norm_topk_prob"),
        )
