"""Which tensors of a checkpoint make up each part of a shard, under one set of names for every family."""

from shardctl.shared.models.architecture import Architecture, Experts
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.stacked import TensorSlice, Weight

Parts = dict[str, Weight]
# A size in the whole model, and this rank's share of it.
_Width = tuple[int, range]


def shard_parts(spec: ShardSpec, checkpoint: Checkpoint) -> dict[str, Parts]:
    """Its rank's slice of each unit: `layer-N`, `embedding`, `norm`, and `head` unless it is the embedding."""
    a = spec.model.architecture

    def table(tensor: str) -> Parts:
        return {
            "table": Weight(checkpoint, [TensorSlice.whole(tensor, a.vocabulary, a.hidden).cut(spec.slice.vocabulary)])
        }

    units = {f"layer-{layer}": _Layer(spec, layer, checkpoint).parts() for layer in range(spec.start, spec.end)}
    if spec.is_first or (spec.is_last and a.tied_head):
        units["embedding"] = table("model.embed_tokens.weight")
    if spec.is_last:
        units["norm"] = {"gain": Weight(checkpoint, [TensorSlice.whole("model.norm.weight", a.hidden)], a.gain_offset)}
    if spec.is_last and not a.tied_head:
        units["head"] = table("lm_head.weight")
    return units


def head_unit(a: Architecture) -> str:
    return "embedding" if a.tied_head else "head"


class _Layer:
    """`qkv` is the queries, keys and values; `gate_up` the gates and what they scale, for each expert in turn."""

    def __init__(self, spec: ShardSpec, layer: int, checkpoint: Checkpoint) -> None:
        self._a, self._own = spec.model.architecture, spec.slice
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
        a, heads = self._a, self._own.kv_heads
        queries, keys = (
            (a.kv_heads * size, range(heads.start * size, heads.stop * size))
            for size in (a.heads // a.kv_heads * a.head_dim, a.head_dim)
        )
        qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        parts = self._from_hidden("qkv", qkv, "self_attn.qkv_proj", a.qkv_bias)
        parts |= self._onto_hidden("output", "self_attn.o_proj", queries, a.output_bias)
        if a.qk_norm:
            parts["query_norm"] = self._gain("self_attn.q_norm", a.head_dim)
            parts["key_norm"] = self._gain("self_attn.k_norm", a.head_dim)
        return parts

    def _mlp(self) -> Parts:
        width, has_bias = (self._a.mlp, self._own.mlp), self._a.mlp_bias
        parts = self._from_hidden(
            "gate_up", {"mlp.gate_proj": width, "mlp.up_proj": width}, "mlp.gate_up_proj", has_bias
        )
        return parts | self._onto_hidden("down", "mlp.down_proj", width, has_bias)

    def _experts(self, experts: Experts) -> Parts:
        a, own = self._a, self._own.mlp
        block = "block_sparse_moe" if self._has("block_sparse_moe.gate") else "mlp"

        def matrix(expert: int, name: str, mixtrals_name: str, rows: int, columns: int) -> TensorSlice:
            if self._has(stacked := f"{block}.switch_mlp.{name}"):  # as MLX stores them
                return self._piece(stacked, experts.count, rows, columns).cut(range(expert * rows, (expert + 1) * rows))
            return self._piece(f"{block}.experts.{expert}.{name if block == 'mlp' else mixtrals_name}", rows, columns)

        each, halves = range(experts.count), (("gate_proj", "w1"), ("up_proj", "w3"))
        router = self._piece(f"{block}.gate", experts.count, a.hidden)
        gate_up = [matrix(expert, *half, a.mlp, a.hidden).cut(own) for expert in each for half in halves]
        down = [matrix(expert, "down_proj", "w2", a.hidden, a.mlp).cut(columns=own) for expert in each]
        return {
            "router": Weight(self._checkpoint, [router], keep_float32=True),
            "gate_up": Weight(self._checkpoint, gate_up),
            "down": Weight(self._checkpoint, down),
        }

    def _from_hidden(self, name: str, modules: dict[str, _Width], fused: str, has_bias: bool) -> Parts:
        """The modules' rows, which some checkpoints have in one tensor."""
        total, at, weights, biases = sum(size for size, _ in modules.values()), 0, [], []
        for module, (size, own) in modules.items():
            if self._has(fused):
                module, size, own, at = fused, total, range(at + own.start, at + own.stop), at + size
            weights.append(self._piece(module, size, self._a.hidden).cut(own))
            biases.append(TensorSlice.whole(f"{self._prefix}{module}.bias", size).cut(own))
        return self._linear(name, weights, biases * has_bias)

    def _onto_hidden(self, name: str, module: str, width: _Width, has_bias: bool) -> Parts:
        (size, own), bias = width, TensorSlice.whole(f"{self._prefix}{module}.bias", self._a.hidden)
        return self._linear(name, [self._piece(module, self._a.hidden, size).cut(columns=own)], [bias] * has_bias)

    def _linear(self, name: str, weights: list[TensorSlice], biases: list[TensorSlice]) -> Parts:
        pieces = {name: weights, f"{name}_bias": biases}
        return {name: Weight(self._checkpoint, each) for name, each in pieces.items() if each}

    def _gain(self, module: str, size: int) -> Weight:
        return Weight(self._checkpoint, [self._piece(module, size)], self._a.gain_offset)

    def _piece(self, module: str, *shape: int) -> TensorSlice:
        return TensorSlice.whole(f"{self._prefix}{module}.weight", *shape)

    def _has(self, module: str) -> bool:
        return f"{self._prefix}{module}.weight" in self._checkpoint.manifest.tensors
