"""The language model of Gemma 3."""

import math

from msgspec.structs import replace

from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.blocks import Attention
from shardctl.shared.models.families.llama import Llama
from shardctl.shared.models.family import Family
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.rope import Rope
from shardctl.shared.models.rope_config import read_rope


class Gemma3(Llama):
    """Llama with norms on queries, keys and each block's output. Most layers slide, with a rope of their own."""

    model_types = ("gemma3_text",)
    multimodal_type = "gemma3"
    defaults = Family.defaults | {
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "rope_local_base_freq": 1e4,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "vocab_size": 262_208,
    }
    activation_key = "hidden_activation"
    layer_tensors = Family.layer_tensors | {
        "mixer_output_norm": ("post_attention_layernorm",),
        "feed_forward_norm": ("pre_feedforward_layernorm",),
        "feed_forward_output_norm": ("post_feedforward_layernorm",),
    }

    def architecture(self) -> Architecture:
        plain = super().architecture()
        return replace(plain, gain_offset=self.gain_offset(), embedding_scale=math.sqrt(plain.hidden))

    def layer(self, index: int) -> Layer:
        return replace(super().layer(index), output_norms=True)

    def attention(self, index: int) -> Attention:
        plain = super().attention(index)
        return replace(
            plain,
            qk_norm=True,
            scale=1 / math.sqrt(self.config.required("query_pre_attn_scalar", float)),
            rope=self._sliding_rope() if plain.window else plain.rope,
        )

    def window(self, index: int) -> int | None:
        config = self.config
        period = config.optional("sliding_window_pattern", int) or config.get("_sliding_window_pattern", 6)
        return self.stated_window(index, slides_by_default=(index + 1) % period != 0)

    def _sliding_rope(self) -> Rope:
        stated = self.config.section("rope_parameters").get("sliding_attention") or {}
        return read_rope(self.config, {"rope_theta": self.config.values["rope_local_base_freq"]} | stated)
