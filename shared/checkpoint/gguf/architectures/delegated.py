"""The families that only the `mlx` engine runs. Their configs and tensor names are as mlx-lm's classes take them."""

import math
from typing import Any

from shardctl.shared.checkpoint.encodings.derived import PLUS_ONE
from shardctl.shared.checkpoint.gguf.architecture import GgufArchitecture

_LAYER_NORM_EPS = "attention.layer_norm_epsilon"
_GELU = ("gelu", "geglu", "gelu_pytorch_tanh")
# The converter's names for OLMo's and EXAONE's norms, which follow their blocks.
_OUTPUT_NORMS = GgufArchitecture.layer_tensors | {"post_ffw_norm": "post_feedforward_layernorm"}
# The settings of llama3 scaling that every published model has, whatever its factor.
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


class CommandRGguf(GgufArchitecture):
    """Cohere's Command R."""

    name = "command-r"
    model_type = "cohere"
    norm_eps_key = _LAYER_NORM_EPS

    def config(self) -> dict[str, Any]:
        return super().config() | {
            "layer_norm_eps": self.norm_eps,
            "logit_scale": self.metadata.required("logit_scale", float),
            "use_qk_norm": self.has_in_a_layer("attn_q_norm.weight"),
        }


class Cohere2Gguf(CommandRGguf):
    """Command R7B and Command A, with sliding layers."""

    name = "cohere2"
    model_type = "cohere2"

    def config(self) -> dict[str, Any]:
        return super().config() | self.windows(period=4)


class Ernie45Gguf(GgufArchitecture):
    """The dense ERNIE 4.5."""

    name = "ernie4_5"
    model_type = "ernie4_5"

    def config(self) -> dict[str, Any]:
        return super().config() | {"use_bias": self.has_in_a_layer("attn_q.bias"), "attention_bias": None}


class Exaone4Gguf(GgufArchitecture):
    """EXAONE 4. Its llama3 scaling is stored as a factor for each pair, and mlx-lm wants the settings."""

    name = "exaone4"
    model_type = "exaone4"
    layer_tensors = _OUTPUT_NORMS

    def config(self) -> dict[str, Any]:
        windows = self.windows(period=4)
        pattern = "".join("L" if kind == "sliding_attention" else "G" for kind in windows["layer_types"])
        slides = windows["sliding_window"] and "L" in pattern
        return super().config() | windows | {"sliding_window_pattern": pattern if slides else None}

    def rope(self) -> dict[str, Any]:
        rope = super().rope()
        if not self.has("rope_freqs.weight"):
            return rope
        factors = self.take_factors("rope_freqs.weight")
        for pair, factor in enumerate(factors):
            usual = _llama3_factor(rope["rope_theta"] ** (-pair / len(factors)), factors[-1])
            if not math.isclose(factor, usual, rel_tol=1e-4):
                raise ValueError("its rope_freqs.weight is not the usual llama3 scaling")
        return rope | _LLAMA3 | {"rope_type": "llama3", "factor": factors[-1]}


class GemmaGguf(GgufArchitecture):
    """The first Gemma."""

    name = "gemma"
    model_type = "gemma"
    activations = _GELU
    derived_tensors = dict.fromkeys(("attn_norm.weight", "ffn_norm.weight", "output_norm.weight"), PLUS_ONE)

    def config(self) -> dict[str, Any]:
        return super().config() | {"hidden_act": "gelu"}


class Glm4Gguf(GgufArchitecture):
    """The dense GLM-4."""

    name = "glm4"
    model_type = "glm4"
    layer_tensors = GgufArchitecture.layer_tensors | {
        "ffn_up": "mlp.gate_up_proj",
        "post_attention_norm": "post_self_attn_layernorm",
        "post_ffw_norm": "post_mlp_layernorm",
    }

    def config(self) -> dict[str, Any]:
        """With sections for pictures in its rope, the converter turns neighbouring pairs into halves."""
        return super().config() | {"rope_traditional": not self.metadata.flag("rope.dimension_sections")}


class NemotronGguf(GgufArchitecture):
    """Nemotron-4 and Minitron."""

    name = "nemotron"
    model_type = "nemotron"
    norm_eps_key = _LAYER_NORM_EPS
    activations = ("relu2",)
    derived_tensors = GemmaGguf.derived_tensors

    def config(self) -> dict[str, Any]:
        has_bias = self.has_in_a_layer("ffn_down.bias")
        return super().config() | {"hidden_act": "relu2", "norm_eps": self.norm_eps, "mlp_bias": has_bias}


class Olmo2Gguf(GgufArchitecture):
    """OLMo 2, and with sliding layers OLMo 3."""

    name = "olmo2"
    model_type = "olmo2"
    layer_tensors = _OUTPUT_NORMS

    def config(self) -> dict[str, Any]:
        windows = self.windows(period=4)
        return super().config() | (windows | {"model_type": "olmo3"} if windows["sliding_window"] else {})


class SeedOssGguf(GgufArchitecture):
    """ByteDance's Seed-OSS."""

    name = "seed_oss"
    model_type = "seed_oss"

    def config(self) -> dict[str, Any]:
        return super().config() | {
            "attention_bias": self.has_in_a_layer("attn_q.bias"),
            "attention_out_bias": self.has_in_a_layer("attn_output.bias"),
            "mlp_bias": self.has_in_a_layer("ffn_down.bias"),
        }


class SmolLm3Gguf(GgufArchitecture):
    """SmolLM3, with Llama's permuted rows. Unless the file says otherwise, every fourth layer has no rope."""

    name = "smollm3"
    model_type = "smollm3"
    implemented = ("attention.rope_pattern",)

    def config(self) -> dict[str, Any]:
        rotates = self.metadata.optional("attention.rope_pattern", list[bool])
        return super().config() | {"rope_traditional": True, "no_rope_layers": rotates}


class StableLmGguf(GgufArchitecture):
    """StableLM 2. Its tensors tell whether its blocks are parallel, which the file's own flag may not."""

    name = "stablelm"
    model_type = "stablelm"
    norm_eps_key = _LAYER_NORM_EPS
    layer_tensors = GgufArchitecture.layer_tensors | {
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
    }

    def config(self) -> dict[str, Any]:
        return super().config() | {
            "layer_norm_eps": self.norm_eps,
            "attention_bias": None,
            "use_qkv_bias": self.has_in_a_layer("attn_q.bias"),
            "qk_layernorm": self.has_in_a_layer("attn_q_norm.weight"),
            "use_parallel_residual": not self.has_in_a_layer("ffn_norm.weight"),
        }


class Starcoder2Gguf(GgufArchitecture):
    """StarCoder2. The converter drops its window."""

    name = "starcoder2"
    model_type = "starcoder2"
    norm_eps_key = _LAYER_NORM_EPS
    activations = _GELU
    layer_tensors = GgufArchitecture.layer_tensors | {"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}

    def config(self) -> dict[str, Any]:
        own = {"hidden_act": "gelu_pytorch_tanh", "norm_epsilon": self.norm_eps, "attention_bias": None}
        return super().config() | own


def _llama3_factor(frequency: float, largest: float) -> float:
    """By how much llama3 scaling slows a pair of that frequency."""
    turns = _LLAMA3["original_max_position_embeddings"] * frequency / math.tau
    low, high = _LLAMA3["low_freq_factor"], _LLAMA3["high_freq_factor"]
    kept = min(max((turns - low) / (high - low), 0), 1)
    return 1 / (kept + (1 - kept) / largest)
