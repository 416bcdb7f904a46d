"""What a block computes with."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from shardctl.shared.models.rope import Rope
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.mlx.rope import Rotation
from shardctl.worker.engines.mlx.weights import MlxWeights


@dataclass(frozen=True)
class LayerContext:
    """One layer of a shard: its weights, and the operations that all blocks share."""

    spec: ShardSpec
    index: int
    weights: MlxWeights
    rotation: Callable[[Rope, int], Rotation]  # for heads of that size
    ring: mx.distributed.Group | None  # of its tensor-parallel ranks

    def normalise(self, rows: mx.array, gain: str | None, epsilon: float | None = None) -> mx.array:
        """An RMS norm along the last axis, with the gain of that name."""
        gains = self.weights.vector(gain, rows.dtype) if gain else None
        return mx.fast.rms_norm(rows, gains, epsilon or self.spec.model.architecture.norm_eps)

    def project(self, name: str, inputs: mx.array) -> mx.array:
        """The product with that matrix, plus its bias if it has one."""
        return self.add_bias(name, self.weights.multiply(name, inputs))

    def project_out(self, name: str, inputs: mx.array) -> mx.array:
        """The same for a block's last matrix, of which each rank has some columns."""
        return self.add_bias(name, self.add_up_ranks(self.weights.multiply(name, inputs)))

    def add_bias(self, name: str, outputs: mx.array) -> mx.array:
        bias = f"{name}_bias"
        return outputs + self.weights.vector(bias, outputs.dtype) if self.weights.has_vector(bias) else outputs

    def add_up_ranks(self, own_share: mx.array) -> mx.array:
        return mx.distributed.all_sum(own_share, group=self.ring) if self.ring else own_share
