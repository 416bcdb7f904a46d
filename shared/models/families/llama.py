"""Llama 2 and 3, and the many models that share their architecture, such as SmolLM2."""

from msgspec.structs import replace

from shardctl.shared.models.blocks import Attention, Mlp
from shardctl.shared.models.family import Family


class Llama(Family):
    """The plain transformer, with biases if its config asks for them."""

    model_types = ("llama",)
    defaults = Family.defaults | {"max_position_embeddings": 2048}

    def attention(self, index: int) -> Attention:
        has_bias = self.config.flag("attention_bias")
        return replace(super().attention(index), qkv_bias=has_bias, output_bias=has_bias)

    def mlp(self) -> Mlp:
        return replace(super().mlp(), bias=self.config.flag("mlp_bias"))
