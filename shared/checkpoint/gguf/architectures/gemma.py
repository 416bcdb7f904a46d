"""The language models of Gemma 3 and Gemma 4."""

from typing import Any

from shardctl.shared.checkpoint.gguf.architecture import GgufArchitecture, share

_PERIOD = 6  # unless the file says otherwise, every sixth layer sees the whole context
_LAYERS_OF_27B = 62
_STILL = 1e20  # a pair whose frequency is divided by more does not turn


class Gemma3Gguf(GgufArchitecture):
    """The gains have their 1 added. The converter drops the attention's scale, so that is known by the model's size."""

    name = "gemma3"
    model_type = "gemma3_text"
    implemented = ("attention.scale",)
    activations = ("gelu", "geglu", "gelu_pytorch_tanh")
    layer_tensors = GgufArchitecture.layer_tensors | {
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }

    def config(self) -> dict[str, Any]:
        config = super().config()
        scalar: float = self.head_dim
        if scale := self.metadata.optional("attention.scale", float):
            scalar = scale**-2
        elif self.layer_count == _LAYERS_OF_27B:
            scalar = config["hidden_size"] // config["num_attention_heads"]
        return config | self.windows(_PERIOD) | {"query_pre_attn_scalar": scalar, "whole_gains": True}

    def rope(self) -> dict[str, Any]:
        return {"full_attention": super().rope(), "sliding_attention": _sliding_rope(self)}


class Gemma4Gguf(GgufArchitecture):
    """Its sizes are lists with an entry for each layer, and a tensor says which pairs of the full layers' rope turn."""

    name = "gemma4"
    model_type = "gemma4_text"
    implemented = ("final_logit_softcapping",)
    activations = Gemma3Gguf.activations
    model_tensors = GgufArchitecture.model_tensors | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    layer_tensors = Gemma3Gguf.layer_tensors | {
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_up_exps": "experts.gate_up_proj",
        "ffn_gate_exps": "experts.switch_glu.gate_proj",
        "ffn_up_exps": "experts.switch_glu.up_proj",
        "ffn_down_exps": "experts.switch_glu.down_proj",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
    }
    spare_tensors = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")  # where a layer reads another's KV cache

    def config(self) -> dict[str, Any]:
        metadata = self.metadata
        config = super().config() | self.windows(_PERIOD)
        last = self.layer_count - 1
        config |= {
            "per_layer_config": {str(i): self._sizes(i, kind) for i, kind in enumerate(config["layer_types"])},
            "num_kv_shared_layers": metadata.get("attention.shared_kv_layers", 0),
            "attention_k_eq_v": any(map(self._key_is_value, range(self.layer_count))),
            "use_double_wide_mlp": self.in_layer("feed_forward_length", last) != config["intermediate_size"],
            "final_logit_softcapping": metadata.optional("final_logit_softcapping", float) or None,
            "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", 0),
        }
        if config["hidden_size_per_layer_input"]:
            config["vocab_size_per_layer_input"] = self.rows_of("per_layer_token_embd.weight")
        if metadata.flag("expert_count"):
            config["enable_moe_block"] = True
            config["num_experts"] = self.count("expert_count")
            config["top_k_experts"] = self.count("expert_used_count")
            config["moe_intermediate_size"] = self.in_layer("expert_feed_forward_length", 0)
        return config

    def rope(self) -> dict[str, Any]:
        full = super().rope()
        if self.has("rope_freqs.weight"):
            factors = self.take_factors("rope_freqs.weight")
            turning = factors.count(1.0)
            if len(factors) != self.head_dim // 2 or min(factors[turning:], default=_STILL) < _STILL:
                raise ValueError("its rope_freqs.weight does more than to stop the last pairs")
            full |= {"rope_type": "proportional", "partial_rotary_factor": share(turning, len(factors))}
        return {"full_attention": full, "sliding_attention": _sliding_rope(self)}

    def _sizes(self, layer: int, kind: str) -> dict[str, Any]:
        key = "attention.key_length_swa" if kind == "sliding_attention" else "attention.key_length"
        return {
            "head_dim": self.metadata.required(key, int),
            "num_key_value_heads": self.in_layer("attention.head_count_kv", layer),
        }

    def _key_is_value(self, layer: int) -> bool:
        return self.has(f"blk.{layer}.attn_k.weight") and not self.has(f"blk.{layer}.attn_v.weight")


def _sliding_rope(gemma: GgufArchitecture) -> dict[str, Any]:
    return {"rope_theta": gemma.metadata.get("rope.freq_base_swa", 10_000.0)}
