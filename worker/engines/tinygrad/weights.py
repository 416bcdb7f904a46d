"""The way of a shard's weights from a checkpoint to the device, a few rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tinygrad import Tensor

from shardctl.shared.models.blocks import Attention, Mixer
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.worker.engines.tinygrad.backend import allocate, has_views, write_at
from shardctl.worker.engines.tinygrad.formats import held_format, planes_of
from shardctl.worker.engines.tinygrad.kernels.matrices import DeviceMatrix
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.layout import WeightGroup, shard_weights, tensors_of
from shardctl.worker.weights.stacked import Weight

_WEIGHTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class DeviceWeights:
    """One group of weights on the device, by name. Attention's `qkv` is there as `query`, `key` and `value`."""

    matrices: dict[str, DeviceMatrix] = field(default_factory=dict)
    vectors: dict[str, Tensor] = field(default_factory=dict)


def load_weights(
    spec: ShardSpec, checkpoint: Checkpoint, device: str, on_progress: OnProgress
) -> dict[str, DeviceWeights]:
    dtype = spec.model.dtype
    groups = shard_weights(spec, checkpoint)
    checkpoint.fetch(tensors_of(groups))
    total = sum(weight.rows * _row_bytes(weight, dtype) for group in groups.values() for weight in group.values())
    done = 0

    def report(written: int) -> None:
        nonlocal done
        done += written
        on_progress(Progress("loading", done, total))

    report(0)
    mixers = {f"layer-{index}": layer.mixer for index, layer in spec.layers.items()}
    loaded = {}
    for group_name, group in groups.items():
        on_device = loaded[group_name] = DeviceWeights()
        for name, weight, rows in _unstacked(group, mixers.get(group_name)):
            planes = _upload(weight, rows, dtype, device, report)
            if weight.is_matrix:
                on_device.matrices[name] = DeviceMatrix(held_format(weight, dtype), planes)
            else:
                on_device.vectors[name] = planes[0]
    return loaded


def _row_bytes(weight: Weight, dtype: str) -> int:
    return sum(plane.nbytes for plane in planes_of(weight, dtype, 0, 1))


def _unstacked(group: WeightGroup, mixer: Mixer | None) -> Iterator[tuple[str, Weight, range]]:
    """Each weight's name on the device, and the rows that it has."""
    for name, weight in group.items():
        if isinstance(mixer, Attention) and name.startswith("qkv"):
            keys_start = mixer.heads * mixer.head_dim
            values_start = keys_start + mixer.kv_heads * mixer.head_dim
            yield name.replace("qkv", "query"), weight, range(keys_start)
            yield name.replace("qkv", "key"), weight, range(keys_start, values_start)
            yield name.replace("qkv", "value"), weight, range(values_start, weight.rows)
        else:
            yield name, weight, range(weight.rows)


def _upload(weight: Weight, rows: range, dtype: str, device: str, report: Callable[[int], None]) -> tuple[Tensor, ...]:
    first_row = planes_of(weight, dtype, 0, 1)
    tensors = tuple(allocate(device, plane.dtype.name, len(rows), *plane.shape[1:]) for plane in first_row)
    step = 1 + _WEIGHTS_AT_ONCE // weight.columns if has_views(device) else len(rows)
    for start in rows[::step]:
        planes = planes_of(weight, dtype, start, min(start + step, rows.stop))
        for tensor, plane in zip(tensors, planes, strict=True):
            write_at(tensor, start - rows.start, plane)
        report(sum(plane.nbytes for plane in planes))
    return tensors
