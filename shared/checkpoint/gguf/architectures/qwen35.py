"""Qwen3.5 and its successors."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from shardctl.shared.checkpoint.encodings.derived import NEGATED_EXP
from shardctl.shared.checkpoint.gguf.architecture import GgufArchitecture, layer_of
from shardctl.shared.checkpoint.tensors import TensorInfo

# Newer files hold two matrices in one. The key gives the rows of the second.
_MERGED = {
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight", "ssm.inner_size"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight", "ssm.time_step_rank"),
}


class Qwen35Gguf(GgufArchitecture):
    """The gains have their 1 added, the value heads of linear layers are tiled, and `A_log` is stored as a rate."""

    name = "qwen35"
    model_type = "qwen3_5_text"
    layer_tensors = GgufArchitecture.layer_tensors | {
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }
    derived_tensors = GgufArchitecture.derived_tensors | {"ssm_a": NEGATED_EXP}

    def config(self) -> dict[str, Any]:
        metadata = self.metadata
        value_heads = self.count("ssm.time_step_rank")
        layers = range(self.layer_count)
        return super().config() | {
            "layer_types": ["linear_attention" if self._is_linear(layer) else "full_attention" for layer in layers],
            "linear_conv_kernel_dim": metadata.required("ssm.conv_kernel", int),
            "linear_key_head_dim": metadata.required("ssm.state_size", int),
            "linear_num_key_heads": self.count("ssm.group_count"),
            "linear_num_value_heads": value_heads,
            "linear_value_head_dim": metadata.required("ssm.inner_size", int) // value_heads,
            "whole_gains": True,
            "gguf_tiled_heads": True,
        }

    def names_in_layer(self, layer: int) -> Mapping[str, str]:
        if self._is_linear(layer):
            return self.layer_tensors | {"attn_qkv": "linear_attn.in_proj_qkv"}
        return self.layer_tensors

    def weights(self) -> dict[str, TensorInfo]:
        weights = {}
        for name, info in super().weights().items():
            layer, own = layer_of(name)
            if own in _MERGED:
                first, second, rows_key = _MERGED[own]
                halves = _parted(info, self.metadata.required(rows_key, int))
                weights[f"blk.{layer}.{first}"], weights[f"blk.{layer}.{second}"] = halves
            else:
                weights[name] = info
        return weights

    def _is_linear(self, layer: int) -> bool:
        """Only newer files list such layers."""
        return self.has(f"blk.{layer}.ssm_a")


class Qwen35MoeGguf(Qwen35Gguf):
    """Qwen3.5 with experts, beside a shared one that has a gate."""

    name = "qwen35moe"
    model_type = "qwen3_5_moe_text"
    layer_tensors = Qwen35Gguf.layer_tensors | {
        "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
        "ffn_up_shexp": "mlp.shared_expert.up_proj",
        "ffn_down_shexp": "mlp.shared_expert.down_proj",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    }

    def config(self) -> dict[str, Any]:
        return super().config() | {
            "num_experts": self.count("expert_count"),
            "num_experts_per_tok": self.count("expert_used_count"),
            "moe_intermediate_size": self.in_layer("expert_feed_forward_length", 0),
            "shared_expert_intermediate_size": self.rows_of("blk.0.ffn_up_shexp.weight"),
        }


def _parted(matrix: TensorInfo, last_rows: int) -> tuple[TensorInfo, TensorInfo]:
    rows, *columns = matrix.shape
    if not 0 < last_rows < rows:
        raise ValueError(f"it has a matrix of {rows} rows that cannot hold {last_rows} and more")
    cut = matrix.end - matrix.size // rows * last_rows
    first = replace(matrix, shape=(rows - last_rows, *columns), end=cut)
    return first, replace(matrix, shape=(last_rows, *columns), start=cut)
