"""Qwen3."""

from msgspec.structs import replace

from shardctl.shared.models.blocks import Attention
from shardctl.shared.models.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    """Qwen2 with a norm on each head's query and key, and biases only if its config asks for them."""

    model_types = ("qwen3",)
    defaults = Qwen2.defaults | {"head_dim": 128}

    def attention(self, index: int) -> Attention:
        has_bias = self.config.flag("attention_bias")
        return replace(super().attention(index), qk_norm=True, qkv_bias=has_bias, output_bias=has_bias)
