"""Cuts a layer down to one rank's slice, whose two last products then add up over the ring."""

import math
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.nn.layers.distributed import shard_linear

from shardctl.shared.errors import LinkError
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.mlx import SUPPORT

_SMALLEST_GROUP = 32


def check_sliceable(spec: ShardSpec) -> None:
    """As far as the architecture tells. A LinkError makes the broker use a pipeline."""
    architecture = spec.model.architecture
    assert SUPPORT.slicing
    if not SUPPORT.slicing.allows(architecture, spec.ranks):
        raise LinkError(
            f"The mlx engine cannot slice this {architecture.family} among {spec.ranks} ranks: it slices only dense "
            "layers, and only if the ranks divide their key-value heads and their MLP columns evenly."
        )


def slice_layer(module: Any, ring: mx.distributed.Group, index: int) -> None:
    layers = module.model.layers
    layer = layers[index]
    for linear in (layer.self_attn.o_proj, layer.mlp.down_proj):
        if isinstance(linear, nn.QuantizedLinear):
            _align_groups(linear, ring.size())
    if hasattr(module, "shard"):
        module.model.layers = [layer]  # it slices every layer that it finds
        module.shard(ring)
        module.model.layers = layers
    else:
        _slice_by_hand(layer.self_attn, layer.mlp, ring)
    mx.eval(layer.parameters())  # until then, a slice keeps the whole matrix alive


def _align_groups(linear: Any, ranks: int) -> None:
    """A cut must fall between groups of columns. Halving a group, with its scale repeated, changes no weight."""
    columns = linear.scales.shape[-1] * linear.group_size // ranks
    group = math.gcd(columns, linear.group_size)
    if group < _SMALLEST_GROUP:
        raise LinkError(
            f"Each of {ranks} ranks would get {columns} columns of a quantised matrix, "
            f"and MLX needs a multiple of {_SMALLEST_GROUP}."
        )
    for factors in ("scales", "biases"):
        linear[factors] = mx.repeat(linear[factors], linear.group_size // group, axis=-1)
    linear.group_size = group


def _slice_by_hand(attention: Any, mlp: Any, ring: mx.distributed.Group) -> None:
    """What `shard` does in the classes that have it. Phi-3's fused matrices are cut segment by segment."""
    queries, keys = (heads * attention.head_dim for heads in (attention.n_heads, attention.n_kv_heads))
    segments: dict[str, int | list[int]] = {"qkv_proj": [queries, queries + keys], "gate_up_proj": 2}
    for block in (attention, mlp):
        for name in [name for name in block if name.endswith("_proj")]:
            direction = "sharded-to-all" if name in ("o_proj", "down_proj") else "all-to-sharded"
            block[name] = shard_linear(block[name], direction, segments=segments.get(name, 1), group=ring)
    attention.n_heads //= ring.size()
    attention.n_kv_heads //= ring.size()
