"""The forward pass, for any range of layers. It runs only while a program is being recorded."""

from collections.abc import Mapping
from typing import assert_never

from tinygrad import Tensor

from shardctl.shared.models.blocks import Attention, Experts, Mlp
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.tinygrad.batch import DeviceBatch
from shardctl.worker.engines.tinygrad.kernels.attention import attend, store_kv
from shardctl.worker.engines.tinygrad.kernels.experts import combine, route
from shardctl.worker.engines.tinygrad.kernels.matrices import embed, multiply, multiply_chosen
from shardctl.worker.engines.tinygrad.kernels.rowwise import activate, add_bias, add_scaled, normalise, rotate
from shardctl.worker.engines.tinygrad.weights import DeviceWeights
from shardctl.worker.weights.layout import head_group


class TinygradModel:
    """A shard's forward pass, over its weights and KV cache on the device."""

    def __init__(self, spec: ShardSpec, weights: Mapping[str, DeviceWeights], caches: Mapping[int, Tensor]) -> None:
        self._spec = spec
        self._architecture = spec.model.architecture
        self._weights = weights
        self._caches = caches  # by layer

    def hidden(self, batch: DeviceBatch) -> Tensor:
        x = batch.inputs
        if self._spec.is_first:
            table = self._weights["embedding"].matrices["table"]
            x = embed(x, table, self._architecture.hidden, self._architecture.embedding_scale).realize()
        for index, layer in self._spec.layers.items():
            # Layer by layer, so that tinygrad finds the schedule of each but the first in its cache.
            x = self._layer(x, index, layer, batch).realize()
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        head = self._weights[head_group(self._architecture)]
        return self._linear(self._norm(hidden, self._weights["norm"], "gain"), head, "table")

    def _layer(self, x: Tensor, index: int, layer: Layer, batch: DeviceBatch) -> Tensor:
        weights = self._weights[f"layer-{index}"]
        for half, block in (("mixer", layer.mixer), ("feed_forward", layer.feed_forward)):
            inputs = self._norm(x, weights, f"{half}_norm")
            match block:
                case Attention():
                    outputs = self._attention(inputs, block, weights, self._caches[index], batch)
                case Mlp():
                    outputs = self._mlp(inputs, block, weights)
                case Experts():
                    outputs = self._experts(inputs, block, weights)
                case _:
                    assert_never(block)
            if layer.output_norms:
                outputs = self._norm(outputs, weights, f"{half}_output_norm")
            x = add_scaled(x, outputs, layer.residual_scale)
        return x

    def _attention(
        self, x: Tensor, block: Attention, weights: DeviceWeights, cache: Tensor, batch: DeviceBatch
    ) -> Tensor:
        queries, keys, values = (self._linear(x, weights, name) for name in ("query", "key", "value"))
        if block.qk_norm:
            queries = self._norm(queries, weights, "query_norm")
            keys = self._norm(keys, weights, "key_norm")
        angles = batch.angles[block.rope, block.head_dim]
        queries = rotate(queries, angles, block.head_dim)
        keys = rotate(keys, angles, block.head_dim)
        cache = store_kv(cache, keys, values, batch)
        window = block.window or self._architecture.max_context
        return self._linear(attend(queries, cache, batch, block.heads, window, block.scale), weights, "output")

    def _mlp(self, x: Tensor, block: Mlp, weights: DeviceWeights) -> Tensor:
        activated = activate(self._linear(x, weights, "gate_up"), block.width, block.activation)
        return self._linear(activated, weights, "down")

    def _experts(self, x: Tensor, block: Experts, weights: DeviceWeights) -> Tensor:
        choices, shares = route(self._linear(x, weights, "router"), block)
        gate_up = multiply_chosen(x, weights.matrices["gate_up"], choices, block.count, self._architecture.hidden)
        activated = activate(gate_up, block.width, block.activation)
        outputs = multiply_chosen(activated, weights.matrices["down"], choices, block.count, block.width)
        return combine(outputs, shares)

    def _linear(self, x: Tensor, weights: DeviceWeights, name: str) -> Tensor:
        product = multiply(x, weights.matrices[name])
        bias = weights.vectors.get(f"{name}_bias")
        return product if bias is None else add_bias(product, bias)

    def _norm(self, x: Tensor, weights: DeviceWeights, name: str) -> Tensor:
        return normalise(x, weights.vectors[name], self._architecture.norm_eps)
