"""The base of every family: the transformer that most of them vary."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec.structs import replace

from shardctl.shared.models.architecture import Architecture, LayerList
from shardctl.shared.models.blocks import Activation, Attention, FeedForward, Mixer, Mlp
from shardctl.shared.models.config import Config, unsupported
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.rope import Rope
from shardctl.shared.models.rope_config import read_rope, stated_rope

# For each role, the modules that may hold it in a checkpoint. The first that is there counts.
TensorNames = dict[str, tuple[str, ...]]

_NOT_IMPLEMENTED = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "mlp_only_layers",
    "dual_chunk_attention_config",
    "rope_traditional",
    "rope_interleaved",
)


class Family:
    """The models of one `model_type`: how their config becomes an `Architecture`, and what their tensors are called.

    A subclass in `families/` overrides what sets it apart. By itself this is Llama without biases.
    """

    model_types: ClassVar[tuple[str, ...]]
    # The `model_type` of checkpoints that hold it under `text_config`, beside a vision tower.
    multimodal_type: ClassVar[str | None] = None
    # Other values of `model_type` that mean the same.
    other_types: ClassVar[tuple[str, ...]] = ()
    # The one engine that runs it, if its layers are not described in full.
    delegated_to: ClassVar[str | None] = None
    is_encoder: ClassVar[bool] = False

    # What transformers assumes where a config is silent. A null in the config overrules it.
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_act": "silu",
        "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": False,
    }
    activation_key: ClassVar[str] = "hidden_act"
    activations: ClassVar[dict[str, Activation]] = {
        "silu": "silu",
        "swish": "silu",
        "gelu_pytorch_tanh": "gelu_tanh",
        "gelu_new": "gelu_tanh",
    }
    has_partial_rope: ClassVar[bool] = False
    # Settings that it implements, and that other families refuse.
    implemented: ClassVar[tuple[str, ...]] = ()

    # A checkpoint that was saved without a head has names without this.
    base_prefix: ClassVar[str] = "model."
    model_tensors: ClassVar[TensorNames] = {
        "embedding": ("model.embed_tokens",),
        "final_norm": ("model.norm",),
        "head": ("lm_head",),
    }
    layer_prefix: ClassVar[str] = "model.layers.{layer}."
    # Roles that share a module lie in it one after another. A module of experts without `{expert}` holds them all.
    layer_tensors: ClassVar[TensorNames] = {
        "mixer_norm": ("input_layernorm",),
        "query": ("self_attn.q_proj", "self_attn.qkv_proj"),
        "key": ("self_attn.k_proj", "self_attn.qkv_proj"),
        "value": ("self_attn.v_proj", "self_attn.qkv_proj"),
        "output": ("self_attn.o_proj",),
        "query_norm": ("self_attn.q_norm",),
        "key_norm": ("self_attn.k_norm",),
        "feed_forward_norm": ("post_attention_layernorm",),
        "gate": ("mlp.gate_proj", "mlp.gate_up_proj"),
        "up": ("mlp.up_proj", "mlp.gate_up_proj"),
        "down": ("mlp.down_proj",),
        "router": ("mlp.gate",),
        "expert_gate": ("mlp.experts.{expert}.gate_proj", "mlp.switch_mlp.gate_proj", "mlp.experts.gate_up_proj"),
        "expert_up": ("mlp.experts.{expert}.up_proj", "mlp.switch_mlp.up_proj", "mlp.experts.gate_up_proj"),
        "expert_down": ("mlp.experts.{expert}.down_proj", "mlp.switch_mlp.down_proj", "mlp.experts.down_proj"),
    }
    # Modules whose roles take turns row by row, and do not lie one after another.
    interleaved_modules: ClassVar[tuple[str, ...]] = ()
    # Tensors, by their names with any suffix, that hold the transposes of their matrices.
    transposed_tensors: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = Config(self.defaults | dict(config))

    def implied_settings(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        """What the shapes of a checkpoint's tensors, by their names, add to its config."""
        return {}

    def check(self) -> None:
        """Refuse the settings that would otherwise be ignored."""
        for key in _NOT_IMPLEMENTED:
            if self.config.flag(key) and key not in self.implemented:
                raise unsupported(key, self.config.values[key])

    def architecture(self) -> Architecture:
        config = self.config
        layers = [self.layer(index) for index in range(config.required("num_hidden_layers", int))]
        return Architecture(
            family=config.required("model_type", str),
            layer_list=LayerList.of(layers),
            hidden=config.required("hidden_size", int),
            vocabulary=config.required("vocab_size", int),
            max_context=self.max_context(),
            norm_eps=config.required("rms_norm_eps", float),
            tied_head=config.flag("tie_word_embeddings"),
            delegated_to=self.delegated_to,
        )

    def max_context(self) -> int:
        limit = self.config.required("max_position_embeddings", int)
        rope = self.rope()
        if rope.kind == "yarn":  # publishers tell users to add the scaling, and leave the limit as it was
            return max(limit, int(rope.factor * rope.original_context))
        return limit

    def gain_offset(self) -> float:
        """For families that store each norm's gain less 1, unless a converter has added that."""
        return 0.0 if self.config.flag("whole_gains") else 1.0

    def layer(self, index: int) -> Layer:
        return Layer(self.mixer(index), self.feed_forward(index))

    def mixer(self, index: int) -> Mixer:
        return self.attention(index)

    def attention(self, index: int) -> Attention:
        config = self.config
        heads = config.required("num_attention_heads", int)
        head_dim = config.optional("head_dim", int) or config.required("hidden_size", int) // heads
        return Attention(
            heads=heads,
            kv_heads=config.optional("num_key_value_heads", int) or heads,
            head_dim=head_dim,
            rope=self.rope(),
            scale=1 / math.sqrt(head_dim),
            window=self.window(index),
        )

    def window(self, index: int) -> int | None:
        """The layer's sliding window, if it has one."""
        return None

    def stated_window(self, index: int, slides_by_default: bool) -> int | None:
        """For families with a `sliding_window`: that, if `layer_types` or else the default says that it applies."""
        window = self.config.optional("sliding_window", int)
        if window is None:
            return None
        kind = self.stated_kind("layer_types", index, "sliding_attention", "full_attention")
        slides = kind == "sliding_attention" if kind else slides_by_default
        return window if slides else None

    def stated_kind(self, key: str, index: int, *known: str) -> str | None:
        """The layer's entry in a list such as `layer_types`, if the config has that list."""
        kinds = self.config.optional(key, list[str])
        if not kinds:
            return None
        if not set(kinds) <= set(known) or len(kinds) != self.config.required("num_hidden_layers", int):
            raise unsupported(key, kinds)
        return kinds[index]

    def rope(self) -> Rope:
        """That of the layers that see the whole context."""
        rope = read_rope(self.config, self.rope_settings())
        if rope.share != 1 and not self.has_partial_rope:
            raise unsupported("partial_rotary_factor", rope.share)
        return replace(rope, interleaved=self.config.flag("gguf_interleaved_rope"))

    def rope_settings(self) -> dict[str, Any]:
        return {"rope_theta": self.config.values["rope_theta"]} | stated_rope(self.config)

    def feed_forward(self, index: int) -> FeedForward:
        return self.mlp()

    def mlp(self) -> Mlp:
        return Mlp(self.config.required("intermediate_size", int), self.activation())

    def activation(self) -> Activation:
        name = self.config.optional(self.activation_key, str) or "silu"
        if name not in self.activations:
            raise unsupported(self.activation_key, name)
        return self.activations[name]
