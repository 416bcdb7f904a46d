"""The model, for every family and any range of layers. It runs only while a program is being recorded."""

import math
from collections.abc import Mapping

from tinygrad import Tensor

from shardctl.shared.models.architecture import Experts
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.tinygrad.batch import Batch
from shardctl.worker.engines.tinygrad.kernels.attention import attend, store_kv
from shardctl.worker.engines.tinygrad.kernels.experts import combine, route
from shardctl.worker.engines.tinygrad.kernels.matrices import embed, multiply, multiply_chosen
from shardctl.worker.engines.tinygrad.kernels.rowwise import activate, add, add_bias, normalise, rotate
from shardctl.worker.engines.tinygrad.weights import Unit
from shardctl.worker.weights.layout import head_unit


class TinygradModel:
    def __init__(self, spec: ShardSpec, weights: Mapping[str, Unit], caches: Mapping[int, Tensor]) -> None:
        self._spec, self._a = spec, spec.model.architecture
        self._weights = weights
        self._caches = caches

    def hidden(self, batch: Batch) -> Tensor:
        a, x = self._a, batch.inputs
        if self._spec.is_first:
            x = embed(x, self._weights["embedding"].matrices["table"], a.hidden, a.embedding_scale).realize()
        for number in range(self._spec.start, self._spec.end):
            layer = self._weights[f"layer-{number}"]
            attended = self._attention(self._norm(x, layer, "attention_norm"), layer, number, batch)
            x = add(x, self._norm(attended, layer, "attention_output_norm"))
            inputs = self._norm(x, layer, "mlp_norm")
            outputs = self._experts(inputs, layer, a.experts) if a.experts else self._mlp(inputs, layer)
            # Layer by layer, so that tinygrad finds the schedule of each but the first in its cache.
            x = add(x, self._norm(outputs, layer, "mlp_output_norm")).realize()
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        head = self._weights[head_unit(self._a)]
        return self._linear(self._norm(hidden, self._weights["norm"], "gain"), head, "table")

    def _attention(self, x: Tensor, layer: Unit, number: int, batch: Batch) -> Tensor:
        a = self._a
        queries, keys, values = (self._linear(x, layer, name) for name in ("query", "key", "value"))
        angles = batch.angles[a.rope_of(number)]
        queries = rotate(self._norm(queries, layer, "query_norm"), angles, a.head_dim)
        keys = rotate(self._norm(keys, layer, "key_norm"), angles, a.head_dim)
        cache = store_kv(self._caches[number], keys, values, batch)
        scale = 1 / math.sqrt(a.score_divisor or a.head_dim)
        return self._linear(attend(queries, cache, batch, a.window_of(number), scale), layer, "output")

    def _mlp(self, x: Tensor, layer: Unit) -> Tensor:
        return self._linear(activate(self._linear(x, layer, "gate_up"), self._a.mlp, self._a.activation), layer, "down")

    def _experts(self, x: Tensor, layer: Unit, experts: Experts) -> Tensor:
        a = self._a
        choices, shares = route(self._linear(x, layer, "router"), experts)
        gate_up = multiply_chosen(x, layer.matrices["gate_up"], choices, experts.count, a.hidden)
        activated = activate(gate_up, a.mlp, a.activation)
        return combine(multiply_chosen(activated, layer.matrices["down"], choices, experts.count, a.mlp), shares)

    def _linear(self, x: Tensor, unit: Unit, name: str) -> Tensor:
        product, bias = multiply(x, unit.matrices[name]), unit.vectors.get(f"{name}_bias")
        return product if bias is None else add_bias(product, bias)

    def _norm(self, x: Tensor, unit: Unit, name: str) -> Tensor:
        """If the architecture has that one."""
        return normalise(x, unit.vectors[name], self._a.norm_eps) if name in unit.vectors else x
