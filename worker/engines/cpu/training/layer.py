"""One layer, forward and back. Each block gives its output, with the function that takes a gradient back through it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardctl.shared.models.blocks import Attention, LayerEmbedding, Mlp
from shardctl.shared.models.rope import Rope
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.cpu.training.linear import Linear
from shardctl.worker.engines.cpu.training.operations import TrainedRope, causal_attention, gated, look_up, rms_norm
from shardctl.worker.engines.cpu.training.workspace import Backward, TrainingWorkspace
from shardctl.worker.engines.cpu.weights import MappedWeights
from shardctl.worker.training.backprop import Floats, LoraPair, PackedExamples


@dataclass
class PassState:
    """What the layers share in the pass of one micro-batch."""

    examples: PackedExamples
    embedded: Floats | None  # the tokens' rows of the model's embedding, if its layers have embeddings too
    rotations: dict[tuple[Rope, int], TrainedRope] = field(default_factory=dict)  # by rope and head size
    # By the layers whose keys and values later ones read: those two, and what the readers add to their gradient.
    shared_kv: dict[int, tuple[Floats, Floats]] = field(default_factory=dict)
    shared_gradients: dict[int, Floats] = field(default_factory=dict)


def chain(*backwards: Backward) -> Backward:
    """The way back through operations that ran in this order."""

    def backward(gradient: Floats) -> Floats:
        for step in reversed(backwards):
            gradient = step(gradient)
        return gradient

    return backward


class TrainedLayer:
    """A layer of attention and an MLP, with its part of the adapter."""

    def __init__(
        self,
        space: TrainingWorkspace,
        spec: ShardSpec,
        index: int,
        weights: MappedWeights,
        pairs: Sequence[LoraPair],
        scale: float,
    ) -> None:
        layers = spec.model.architecture.layers
        self._space = space
        self._model = spec.model
        self._index = index
        self._layer = layers[index]
        self._epsilon = float(spec.model.architecture.norm_eps)
        self._shares_kv = any(isinstance(each.mixer, Attention) and each.mixer.kv_layer == index for each in layers)
        self._token_table = weights.matrix("token_table") if self._layer.embedding else None
        self._linear: dict[str, Linear] = {}
        self._vectors: dict[str, Floats] = {}
        for name, weight in weights.group.items():
            if weight.is_matrix:
                self._linear[name] = Linear(space, weights, name, pairs, scale)
            else:
                self._vectors[name] = weights.vector(name).array[: weight.rows]

    def __call__(self, hidden: Floats, state: PassState) -> tuple[Floats, Backward]:
        """It leaves `hidden` as it is."""
        layer = self._layer
        attention, mlp = layer.mixer, layer.feed_forward
        assert isinstance(attention, Attention) and isinstance(mlp, Mlp), "check_trainable refuses the others"
        hidden, mixer_back = self._residual("mixer", hidden, lambda inputs: self._attention(attention, inputs, state))
        hidden, mlp_back = self._residual("feed_forward", hidden, lambda inputs: self._mlp(mlp, inputs))
        backwards = [mixer_back, mlp_back]
        if layer.embedding:
            hidden, embedding_back = self._layer_embedding(layer.embedding, hidden, state)
            backwards.append(embedding_back)
        if layer.output_scale:
            scale = self._vectors["output_scale"]
            hidden *= scale
            backwards.append(lambda gradient: np.multiply(gradient, scale, out=gradient))
        return hidden, chain(*backwards)

    def _residual(
        self, half: str, hidden: Floats, block: Callable[[Floats], tuple[Floats, Backward]]
    ) -> tuple[Floats, Backward]:
        """A block between its norms, added to the hidden state."""
        self._space.pause()
        inputs, norm_back = self._norm(f"{half}_norm", hidden)
        outputs, block_back = block(inputs)
        outputs, output_norm_back = self._norm(f"{half}_output_norm", outputs)
        return self._added(hidden, outputs, chain(norm_back, block_back, output_norm_back), self._layer.residual_scale)

    def _added(self, hidden: Floats, outputs: Floats, branch_back: Backward, scale: float) -> tuple[Floats, Backward]:
        def backward(gradient: Floats) -> Floats:
            self._space.pause()
            of_hidden = branch_back(np.multiply(gradient, scale, out=self._space.floats(*gradient.shape)))
            of_hidden += gradient
            return of_hidden

        if scale != 1:
            outputs *= scale
        outputs += hidden
        return outputs, backward

    def _norm(self, name: str, inputs: Floats) -> tuple[Floats, Backward]:
        """It does nothing if the layer has no such norm."""
        if name not in self._vectors:
            return inputs, chain()
        return rms_norm(self._space, inputs, self._vectors[name], self._epsilon)

    def _mlp(self, block: Mlp, inputs: Floats) -> tuple[Floats, Backward]:
        gates, gate_up_back = self._linear["gate_up"](inputs)
        activated, activation_back = gated(self._space, gates, block.activation)
        outputs, down_back = self._linear["down"](activated)
        return outputs, chain(gate_up_back, activation_back, down_back)

    def _attention(self, block: Attention, inputs: Floats, state: PassState) -> tuple[Floats, Backward]:
        space = self._space
        size = block.heads * block.head_dim
        rotation = self._rotation(block, state)
        projected, qkv_back = self._linear["qkv"](inputs)
        queries, query_norm_back = self._norm("query_norm", projected[:, :size])
        rotation.forward(queries)
        if block.kv_layer is None:
            keys, values, kv_back = self._keys_and_values(block, projected[:, size:], state)
        else:
            keys, values = state.shared_kv[block.kv_layer]
        attended, attention_back = causal_attention(space, block, state.examples, queries, keys, values)
        outputs, output_back = self._linear["output"](attended)

        def heads_back(gradient: Floats) -> Floats:
            of_projected = space.floats(*projected.shape)
            of_queries, of_kv = of_projected[:, :size], of_projected[:, size:]
            if block.kv_layer is None:
                of_kv[:] = state.shared_gradients.pop(self._index, 0)
            else:
                of_kv = self._shared_gradient(block.kv_layer, state)
            attention_back(gradient, of_queries, *_halves(of_kv))
            rotation.backward(of_queries)
            query_norm_back(of_queries)
            if block.kv_layer is None:
                kv_back(of_kv)
            return of_projected

        return outputs, chain(qkv_back, heads_back, output_back)

    def _keys_and_values(
        self, block: Attention, projected: Floats, state: PassState
    ) -> tuple[Floats, Floats, Backward]:
        """The way back works in place."""
        rotation = self._rotation(block, state)
        keys, values = _halves(projected)
        keys, key_norm_back = self._norm("key_norm", keys)
        rotation.forward(keys)
        value_norm_back = chain()
        if block.value_norm:
            values, value_norm_back = rms_norm(self._space, values, np.ones(block.head_dim, np.float32), self._epsilon)
        if self._shares_kv:
            state.shared_kv[self._index] = keys, values

        def backward(gradient: Floats) -> Floats:
            of_keys, of_values = _halves(gradient)
            rotation.backward(of_keys)
            key_norm_back(of_keys)
            value_norm_back(of_values)
            return gradient

        return keys, values, backward

    def _shared_gradient(self, kv_layer: int, state: PassState) -> Floats:
        if kv_layer not in state.shared_gradients:
            rows, width = state.shared_kv[kv_layer][0].shape
            state.shared_gradients[kv_layer] = self._space.floats(rows, 2 * width)
            state.shared_gradients[kv_layer].fill(0)
        return state.shared_gradients[kv_layer]

    def _rotation(self, block: Attention, state: PassState) -> TrainedRope:
        key = block.rope, block.head_dim
        if key not in state.rotations:
            state.rotations[key] = TrainedRope(self._space, block, self._model.context, state.examples)
        return state.rotations[key]

    def _layer_embedding(self, block: LayerEmbedding, hidden: Floats, state: PassState) -> tuple[Floats, Backward]:
        space = self._space
        assert self._token_table and state.embedded is not None
        looked_up = look_up(space, self._token_table, state.examples, block.table_scale)
        projected, _ = self._linear["token_projection"](state.embedded)
        # Dividing by the root of the hidden size first would change only the part that epsilon plays.
        values, _ = rms_norm(space, projected, self._vectors["token_norm"], self._epsilon * hidden.shape[1])
        gates, gate_back = self._linear["token_gate"](hidden)

        both = space.floats(len(hidden), 2 * looked_up.shape[1])  # each in whole groups
        gate_half, value_half = (half[:, : block.width] for half in _halves(both))
        gate_half[:] = gates
        np.add(values, looked_up[:, : block.width], out=value_half)
        activated, activation_back = gated(space, both, block.activation)
        outputs, output_back = self._linear["token_output"](activated[:, : block.width])
        outputs, norm_back = self._norm("token_output_norm", outputs)
        branch_back = chain(gate_back, lambda both: both[:, : block.width], activation_back, output_back, norm_back)
        return self._added(hidden, outputs, branch_back, scale=1)


def _halves(array: Floats) -> tuple[Floats, Floats]:
    middle = array.shape[1] // 2
    return array[:, :middle], array[:, middle:]
