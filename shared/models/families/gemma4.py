"""The language model of Gemma 4."""

import math
from typing import Any

from msgspec.structs import replace

from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.blocks import Attention, Experts, ExpertsBesideMlp, FeedForward, LayerEmbedding
from shardctl.shared.models.config import Config, unsupported
from shardctl.shared.models.families.gemma3 import Gemma3
from shardctl.shared.models.family import Family
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.rope import Rope
from shardctl.shared.models.rope_config import read_rope

_DEFAULT_ROPES: dict[str, dict[str, Any]] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_PERIOD = 6  # by default, every sixth layer sees the whole context
_PER_LAYER_SETTINGS = {"head_dim", "num_key_value_heads"}


class Gemma4(Family):
    """Sliding and full layers with heads of different sizes, and norms on queries, keys, values and outputs.

    One size has experts beside its MLPs. The small ones have per-layer embeddings, and their last layers read the KV
    cache of earlier ones.
    """

    model_types = ("gemma4_text",)
    multimodal_type = "gemma4"
    defaults = Family.defaults | {
        "global_head_dim": 512,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 256,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "sliding_window": 512,
        "tie_word_embeddings": True,
        "vocab_size": 262_144,
        "vocab_size_per_layer_input": 262_144,
    }
    activation_key = "hidden_activation"
    implemented = ("final_logit_softcapping", "use_bidirectional_attention")
    model_tensors = Family.model_tensors | {
        "token_table": ("model.embed_tokens_per_layer",),
        "token_projection": ("model.per_layer_model_projection",),
        "token_norm": ("model.per_layer_projection_norm",),
    }
    layer_tensors = Gemma3.layer_tensors | {
        "shared_gate": ("mlp.gate_proj",),
        "shared_up": ("mlp.up_proj",),
        "shared_down": ("mlp.down_proj",),
        "shared_output_norm": ("post_feedforward_layernorm_1",),
        "router": ("router.proj",),
        "router_norm": ("router.scale",),
        "expert_scales": ("router.per_expert_scale",),
        "experts_norm": ("pre_feedforward_layernorm_2",),
        "expert_gate": ("experts.gate_up_proj", "experts.switch_glu.gate_proj", "experts.{expert}.gate_proj"),
        "expert_up": ("experts.gate_up_proj", "experts.switch_glu.up_proj", "experts.{expert}.up_proj"),
        "expert_down": ("experts.down_proj", "experts.switch_glu.down_proj", "experts.{expert}.down_proj"),
        "experts_output_norm": ("post_feedforward_layernorm_2",),
        "token_gate": ("per_layer_input_gate",),
        "token_output": ("per_layer_projection",),
        "token_output_norm": ("post_per_layer_input_norm",),
        "output_scale": ("layer_scalar",),
    }

    def check(self) -> None:
        super().check()
        self.config.require_value("use_bidirectional_attention", "vision")  # which leaves text causal

    def architecture(self) -> Architecture:
        plain = super().architecture()
        sources = [self._kv_layer(index) for index in range(plain.layer_count)]
        first_source = min((source for source in sources if source is not None), default=plain.layer_count)
        return replace(
            plain,
            embedding_scale=math.sqrt(plain.hidden),
            logit_softcap=self.config.optional("final_logit_softcapping", float),
            forbidden_cuts=tuple(range(first_source + 1, plain.layer_count)),
        )

    def layer(self, index: int) -> Layer:
        return replace(super().layer(index), output_norms=True, embedding=self._embedding(), output_scale=True)

    def attention(self, index: int) -> Attention:
        config = self.config
        window = self.window(index)
        sizes = Config(config.values | self._own_settings(index))
        heads = config.required("num_attention_heads", int)
        return Attention(
            heads=heads,
            kv_heads=sizes.optional("num_key_value_heads", int) or heads,
            head_dim=sizes.required("head_dim", int),
            rope=self._rope("sliding_attention" if window else "full_attention"),
            scale=1.0,
            window=window,
            qkv_bias=config.flag("attention_bias"),
            output_bias=config.flag("attention_bias"),
            qk_norm=True,
            value_norm=True,
            key_is_value=config.flag("attention_k_eq_v") and not window,
            kv_layer=self._kv_layer(index),
            always_causal=not window,
        )

    def window(self, index: int) -> int | None:
        """The last layer never slides, whatever the config says."""
        if index == self.config.required("num_hidden_layers", int) - 1:
            return None
        return self.stated_window(index, slides_by_default=(index + 1) % _PERIOD != 0)

    def rope(self) -> Rope:
        return self._rope("full_attention")

    def feed_forward(self, index: int) -> FeedForward:
        config = self.config
        mlp = self.mlp()
        if config.flag("use_double_wide_mlp") and self._kv_layer(index) is not None:
            mlp = replace(mlp, width=2 * mlp.width)
        if not config.flag("enable_moe_block"):
            return mlp
        experts = Experts(
            count=config.required("num_experts", int),
            active=config.required("top_k_experts", int),
            width=config.optional("expert_intermediate_size", int) or config.required("moe_intermediate_size", int),
            activation=self.activation(),
            expert_scales=True,
        )
        return ExpertsBesideMlp(mlp, experts)

    def _rope(self, kind: str) -> Rope:
        stated = self.config.section("rope_parameters").get(kind) or _DEFAULT_ROPES[kind]
        rope = read_rope(self.config, stated)
        if rope.share != 1:
            raise unsupported("partial_rotary_factor", rope.share)
        return rope

    def _own_settings(self, index: int) -> dict[str, object]:
        """The sizes in which a layer differs from the config's own, in either spelling."""
        config = self.config
        if "per_layer_config" in config.values:
            by_layer = {int(layer): settings for layer, settings in config.section("per_layer_config").items()}
            settings = dict(by_layer.get(index, {}))
            if settings.keys() - _PER_LAYER_SETTINGS:
                raise unsupported("per_layer_config", settings)
            return settings
        if self.window(index):
            return {}
        settings = {"head_dim": config.required("global_head_dim", int)}
        if config.flag("attention_k_eq_v") and (kv_heads := config.optional("num_global_key_value_heads", int)):
            settings["num_key_value_heads"] = kv_heads
        return settings

    def _kv_layer(self, index: int) -> int | None:
        """For a layer without a KV cache of its own: the last of its kind that has one."""
        shared = self.config.get("num_kv_shared_layers", 0)
        first_shared = self.config.required("num_hidden_layers", int) - shared
        if index < first_shared:
            return None
        alike = [layer for layer in range(first_shared) if self.window(layer) == self.window(index)]
        if not alike:
            raise unsupported("num_kv_shared_layers", shared)
        return alike[-1]

    def _embedding(self) -> LayerEmbedding | None:
        config = self.config
        width = config.optional("hidden_size_per_layer_input", int)
        if not width:
            return None
        vocabulary = config.required("vocab_size_per_layer_input", int)
        if vocabulary < config.required("vocab_size", int):
            raise unsupported("vocab_size_per_layer_input", vocabulary)
        return LayerEmbedding(width, vocabulary, self.activation(), pad_token=config.get("pad_token_id", 0))
