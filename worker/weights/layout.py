"""Which tensors of a checkpoint make up each part of a shard, under one set of names for every family."""

from shardctl.shared.architecture import Architecture, Experts
from shardctl.shared.model import ShardSpec
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.parts import Part, Piece

Parts = dict[str, Part]


def shard_parts(spec: ShardSpec, checkpoint: Checkpoint) -> dict[str, Parts]:
    """By unit: `layer-N`, `embedding`, `norm`, and `head` unless it is the embedding."""
    a = spec.model.architecture
    units = {f"layer-{layer}": _Layer(a, layer, checkpoint).parts() for layer in range(spec.start, spec.end)}
    if spec.is_first or (spec.is_last and a.tied_head):
        table = Piece.whole("model.embed_tokens.weight", a.vocabulary, a.hidden)
        units["embedding"] = {"table": Part(checkpoint, [table])}
    if spec.is_last:
        units["norm"] = {"gain": Part(checkpoint, [Piece.whole("model.norm.weight", a.hidden)], a.gain_offset)}
    if spec.is_last and not a.tied_head:
        units["head"] = {"table": Part(checkpoint, [Piece.whole("lm_head.weight", a.vocabulary, a.hidden)])}
    return units


def head_unit(a: Architecture) -> str:
    return "embedding" if a.tied_head else "head"


class _Layer:
    """`qkv` is the queries, keys and values; `gate_up` the gates and what they scale, for each expert in turn."""

    def __init__(self, a: Architecture, layer: int, checkpoint: Checkpoint) -> None:
        self._a = a
        self._prefix = f"model.layers.{layer}."
        self._checkpoint = checkpoint

    def parts(self) -> Parts:
        a = self._a
        # Gemma's names are right, and everyone else calls the MLP's norm after the attention before it.
        mlp_norm = "pre_feedforward_layernorm" if a.output_norms else "post_attention_layernorm"
        parts = {"attention_norm": self._gain("input_layernorm", a.hidden), **self._attention()}
        parts["mlp_norm"] = self._gain(mlp_norm, a.hidden)
        parts |= self._experts(a.experts) if a.experts else self._mlp()
        if a.output_norms:
            parts["attention_output_norm"] = self._gain("post_attention_layernorm", a.hidden)
            parts["mlp_output_norm"] = self._gain("post_feedforward_layernorm", a.hidden)
        return parts

    def _attention(self) -> Parts:
        a = self._a
        queries, keys = a.heads * a.head_dim, a.kv_heads * a.head_dim
        qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        parts = self._linear("qkv", self._fused("self_attn.qkv_proj", qkv), a.hidden, a.qkv_bias)
        parts |= self._linear("output", {"self_attn.o_proj": a.hidden}, queries, a.output_bias)
        if a.qk_norm:
            parts["query_norm"] = self._gain("self_attn.q_norm", a.head_dim)
            parts["key_norm"] = self._gain("self_attn.k_norm", a.head_dim)
        return parts

    def _mlp(self) -> Parts:
        a = self._a
        gate_up = self._fused("mlp.gate_up_proj", {"mlp.gate_proj": a.mlp, "mlp.up_proj": a.mlp})
        down = self._linear("down", {"mlp.down_proj": a.hidden}, a.mlp, a.mlp_bias)
        return self._linear("gate_up", gate_up, a.hidden, a.mlp_bias) | down

    def _experts(self, experts: Experts) -> Parts:
        a = self._a
        block = "block_sparse_moe" if self._has("block_sparse_moe.gate") else "mlp"

        def matrix(expert: int, name: str, mixtrals_name: str, rows: int, columns: int) -> Piece:
            if self._has(stacked := f"{block}.switch_mlp.{name}"):  # as MLX stores them
                shape = experts.count, rows, columns
                return Piece(f"{self._prefix}{stacked}.weight", shape, range(expert * rows, (expert + 1) * rows))
            return self._piece(f"{block}.experts.{expert}.{name if block == 'mlp' else mixtrals_name}", rows, columns)

        each, halves = range(experts.count), (("gate_proj", "w1"), ("up_proj", "w3"))
        return {
            "router": Part(self._checkpoint, [self._piece(f"{block}.gate", experts.count, a.hidden)], is_delicate=True),
            "gate_up": Part(self._checkpoint, [matrix(e, *half, a.mlp, a.hidden) for e in each for half in halves]),
            "down": Part(self._checkpoint, [matrix(e, "down_proj", "w2", a.hidden, a.mlp) for e in each]),
        }

    def _linear(self, name: str, modules: dict[str, int], columns: int, has_bias: bool) -> Parts:
        parts = {name: Part(self._checkpoint, [self._piece(module, rows, columns) for module, rows in modules.items()])}
        if has_bias:
            biases = [Piece.whole(f"{self._prefix}{module}.bias", rows) for module, rows in modules.items()]
            parts[f"{name}_bias"] = Part(self._checkpoint, biases)
        return parts

    def _fused(self, module: str, separate: dict[str, int]) -> dict[str, int]:
        return {module: sum(separate.values())} if self._has(module) else separate

    def _gain(self, module: str, size: int) -> Part:
        return Part(self._checkpoint, [self._piece(module, size)], self._a.gain_offset)

    def _piece(self, module: str, *shape: int) -> Piece:
        return Piece.whole(f"{self._prefix}{module}.weight", *shape)

    def _has(self, module: str) -> bool:
        return f"{self._prefix}{module}.weight" in self._checkpoint.manifest.tensors
