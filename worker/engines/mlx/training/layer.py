"""One layer of a training pass: the engine's own, taken apart at its attention."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from shardctl.shared.models.blocks import Attention
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.training import TrainingSpec
from shardctl.worker.engines.mlx.blocks.context import LayerContext
from shardctl.worker.engines.mlx.model import run_layer
from shardctl.worker.engines.mlx.training.attention import attend, attend_back
from shardctl.worker.engines.mlx.training.matrices import Factors, with_adapter
from shardctl.worker.training.backprop import LoraPair, PackedExamples

# Keys and values, or their gradients, by the layer that makes them.
KvByLayer = dict[int, mx.array]

# Outside attention each row stands alone. A full micro-batch goes in so many runs, since autograd keeps much for a row.
_RUNS = 4


class _Tap:
    """A `Batch` that notes what a layer gives to attention, and answers with a result that is known already.

    MLX is lazy, so only the part of the layer before attention, or the part after it, is ever computed.
    """

    queries: mx.array

    def __init__(self, positions: mx.array, attended: mx.array | None) -> None:
        self.rope_positions = [positions]
        self.kv: KvByLayer = {}
        self._attended = attended

    def store(self, layer: int, *halves: mx.array) -> None:
        self.kv[layer] = mx.concatenate(list(halves), axis=2)

    def attend(self, layer: int, queries: mx.array, **_: object) -> mx.array:
        self.queries = queries
        return queries if self._attended is None else self._attended


@dataclass(frozen=True)
class MlxTrainedLayer:
    """A layer with its part of the adapter. A name that begins with `of_` is that of a gradient."""

    layer: Layer
    context: LayerContext
    pairs: Sequence[LoraPair]
    training: TrainingSpec
    embed: Callable[[mx.array], mx.array]

    @property
    def kv_layer(self) -> int:
        """The layer whose keys and values it reads, which is mostly itself."""
        return self.context.index if self._attention.kv_layer is None else self._attention.kv_layer

    def forward(self, examples: PackedExamples, rows: mx.array, shared_kv: KvByLayer) -> tuple[mx.array, mx.array]:
        """Its outputs, and the keys and values that it read."""
        queries, kv = self.attention_inputs(examples, rows, shared_kv)
        attended = attend(self._attention, examples.lengths, queries, kv)
        factors = self._factors()
        outputs = []
        for run in self._runs(rows):
            outputs.append(self._compute(examples, run, factors, rows[run], attended[run])[0])
            mx.eval(outputs)
        return mx.concatenate(outputs), kv

    def attention_inputs(
        self, examples: PackedExamples, rows: mx.array, shared_kv: KvByLayer
    ) -> tuple[mx.array, mx.array]:
        """Its queries, and the keys and values that it reads."""
        _, tap = self._compute(examples, slice(None), self._factors(), rows)
        return tap.queries, (shared_kv | tap.kv)[self.kv_layer]

    def backward(
        self, examples: PackedExamples, rows: mx.array, shared_kv: KvByLayer, of_outputs: mx.array, of_kv: KvByLayer
    ) -> mx.array:
        """Return the gradient of `rows`. That of keys and values gathers in `of_kv` until their own layer takes it.

        By the chain rule, the sum of some outputs, each times its gradient, has the same gradient as the loss.
        """

        def after_attention(factors: Sequence[Factors], inputs: Sequence[mx.array], run: slice) -> mx.array:
            outputs, _ = self._compute(examples, run, factors, *inputs)
            return (outputs * of_outputs[run]).sum()

        def before_attention(factors: Sequence[Factors], inputs: Sequence[mx.array], run: slice) -> mx.array:
            _, tap = self._compute(examples, run, factors, *inputs)
            total = (tap.queries * of_queries[run]).sum()
            for index, own_kv in tap.kv.items():
                total += (own_kv * of_kv[index][run]).sum()
            return total

        queries, kv = self.attention_inputs(examples, rows, shared_kv)
        attended = attend(self._attention, examples.lengths, queries, kv)
        of_rows, of_attended = self._differentiate(after_attention, rows, attended)
        of_queries, of_read = attend_back(self._attention, examples.lengths, queries, kv, of_attended)
        of_kv[self.kv_layer] = of_kv.get(self.kv_layer, 0) + of_read
        (through_attention,) = self._differentiate(before_attention, rows)
        of_kv.pop(self.context.index, None)
        mx.eval(of_kv)
        return of_rows + through_attention

    @property
    def _attention(self) -> Attention:
        assert isinstance(self.layer.mixer, Attention)
        return self.layer.mixer

    def _differentiate(self, function: Callable[..., mx.array], *inputs: mx.array) -> list[mx.array]:
        """Add to the adapter's gradients, and return those of the inputs."""
        factors = self._factors()
        by_run = []
        for run in self._runs(inputs[0]):
            of_factors, of_inputs = mx.grad(function, argnums=(0, 1))(factors, [each[run] for each in inputs], run)
            mx.eval(of_factors, of_inputs)
            by_run.append(of_inputs)
            for pair, (of_a, of_b) in zip(self.pairs, of_factors, strict=True):
                pair.a_gradient[:] += np.asarray(of_a)
                pair.b_gradient[:] += np.asarray(of_b)
        return [mx.concatenate(list(runs)) for runs in zip(*by_run, strict=True)]

    def _runs(self, rows: mx.array) -> list[slice]:
        step = math.ceil(self.training.micro_batch_tokens / _RUNS)
        return [slice(start, start + step) for start in range(0, len(rows), step)]

    def _factors(self) -> list[Factors]:
        """Copied for each pass, since the optimiser changes them."""
        return [(mx.array(pair.a), mx.array(pair.b)) for pair in self.pairs]

    def _compute(
        self,
        examples: PackedExamples,
        run: slice,
        factors: Sequence[Factors],
        rows: mx.array,
        attended: mx.array | None = None,
    ) -> tuple[mx.array, _Tap]:
        """The engine's layer on that run of rows. Without `attended`, only the tap is of use."""
        scale = self.training.alpha / self.training.rank
        weights = with_adapter(self.context.weights, [pair.module for pair in self.pairs], factors, scale)
        positions = np.concatenate([np.arange(length, dtype=np.int32) for length in examples.lengths])
        tap = _Tap(mx.array(positions[run]), attended)
        tokens = mx.array(examples.tokens[run])
        embedded = self.embed(tokens) if self.layer.embedding else None
        return run_layer(self.layer, replace(self.context, weights=weights), rows, tap, tokens, embedded), tap
