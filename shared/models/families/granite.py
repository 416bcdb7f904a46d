"""IBM's dense Granite models."""

from msgspec.structs import replace

from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.blocks import Attention
from shardctl.shared.models.families.llama import Llama
from shardctl.shared.models.layers import Layer


class Granite(Llama):
    """Llama with a scale on each of its embeddings, attention scores, residuals and logits."""

    model_types = ("granite",)
    defaults = Llama.defaults | {
        "attention_multiplier": 1.0,
        "embedding_multiplier": 1.0,
        "logits_scaling": 1.0,
        "residual_multiplier": 1.0,
    }

    def architecture(self) -> Architecture:
        return replace(
            super().architecture(),
            embedding_scale=self.config.required("embedding_multiplier", float),
            logit_scale=1 / self.config.required("logits_scaling", float),
        )

    def layer(self, index: int) -> Layer:
        return replace(super().layer(index), residual_scale=self.config.required("residual_multiplier", float))

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), scale=self.config.required("attention_multiplier", float))
