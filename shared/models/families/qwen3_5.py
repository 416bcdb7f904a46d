"""The language model of Qwen3.5 and its successors."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.blocks import Attention, GatedDelta, Mixer
from shardctl.shared.models.config import Config
from shardctl.shared.models.families.qwen3 import Qwen3
from shardctl.shared.models.family import Family
from shardctl.shared.models.rope import Rope

_DEFAULT_SECTIONS = (11, 11, 10)


class Qwen35(Qwen3):
    """A hybrid: most layers have the gated delta rule, and the others Qwen3's attention with an output gate.

    Its rope has sections for a picture's rows and columns, which all agree for text.
    """

    model_types = ("qwen3_5_text",)
    multimodal_type = "qwen3_5"
    other_types = ("qwen3_5",)
    defaults = Family.defaults | {
        "full_attention_interval": 4,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
        "num_key_value_heads": 4,
        "partial_rotary_factor": 0.25,
    }
    has_partial_rope = True
    layer_tensors = Family.layer_tensors | {
        "delta_qkv": ("linear_attn.in_proj_qkv",),
        "delta_gate": ("linear_attn.in_proj_z",),
        "delta_decay": ("linear_attn.in_proj_a",),
        "delta_beta": ("linear_attn.in_proj_b",),
        "delta_decay_log": ("linear_attn.A_log",),
        "delta_decay_bias": ("linear_attn.dt_bias",),
        "delta_convolution": ("linear_attn.conv1d",),
        "delta_norm": ("linear_attn.norm",),
        "delta_output": ("linear_attn.out_proj",),
    }

    def implied_settings(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        """MLX's converters add 1 to the gains. The only sign of it is that they also swap the convolutions' axes."""
        convolutions = (shape for name, shape in shapes.items() if name.endswith(".linear_attn.conv1d.weight"))
        return {"whole_gains": True} if any(len(shape) == 3 and shape[1] > 1 for shape in convolutions) else {}

    def check(self) -> None:
        super().check()
        self.config.require_value("attn_output_gate", True)
        self.config.require_value("hidden_act", "silu")

    def architecture(self) -> Architecture:
        return replace(super().architecture(), gain_offset=self.gain_offset())

    def mixer(self, index: int) -> Mixer:
        config = self.config
        kind = self.stated_kind("layer_types", index, "linear_attention", "full_attention")
        attends = kind == "full_attention" if kind else (index + 1) % config.get("full_attention_interval", 4) == 0
        if attends:
            return self.attention(index)
        return GatedDelta(
            key_heads=config.required("linear_num_key_heads", int),
            value_heads=config.required("linear_num_value_heads", int),
            key_dim=config.required("linear_key_head_dim", int),
            value_dim=config.required("linear_value_head_dim", int),
            conv_size=config.required("linear_conv_kernel_dim", int),
            tiled_heads=config.flag("gguf_tiled_heads"),
        )

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), output_gate=True)

    def window(self, index: int) -> int | None:
        return None

    def rope(self) -> Rope:
        sections = Config(self.rope_settings()).optional("mrope_section", tuple[int, ...])
        return replace(super().rope(), sections=sections or _DEFAULT_SECTIONS)
