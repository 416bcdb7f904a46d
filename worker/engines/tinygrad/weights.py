"""The way of a shard's weights from a checkpoint to the device, a few rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tinygrad import Tensor

from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.spec import ServedDtype, ShardSpec
from shardctl.shared.protocol.progress import OnProgress, Progress
from shardctl.worker.engines.tinygrad.backend import allocate, has_views, write_at
from shardctl.worker.engines.tinygrad.formats import held_format, planes_of
from shardctl.worker.engines.tinygrad.kernels.matrices import Matrix
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.layout import Parts, shard_parts
from shardctl.worker.weights.stacked import Weight

_WEIGHTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Unit:
    """One of `shard_parts`, with `qkv` as `query`, `key` and `value`."""

    matrices: dict[str, Matrix] = field(default_factory=dict)
    vectors: dict[str, Tensor] = field(default_factory=dict)


def load_weights(spec: ShardSpec, checkpoint: Checkpoint, device: str, on_progress: OnProgress) -> dict[str, Unit]:
    dtype, units = spec.model.dtype, shard_parts(spec, checkpoint)
    every_part = [part for parts in units.values() for part in parts.values()]
    checkpoint.fetch(tensor for part in every_part for tensor in part.tensors)
    done, total = 0, sum(part.rows * _row_bytes(part, dtype) for part in every_part)

    def report(written: int) -> None:
        nonlocal done
        done += written
        on_progress(Progress("loading", done, total))

    report(0)
    weights = {name: Unit() for name in units}
    for unit, parts in zip(weights.values(), units.values(), strict=True):
        for name, part, rows in _separated(parts, spec.model.architecture):
            planes = _upload(part, rows, dtype, device, report)
            if part.columns:
                unit.matrices[name] = Matrix(held_format(part, dtype), planes)
            else:
                unit.vectors[name] = planes[0]
    return weights


def _row_bytes(part: Weight, dtype: ServedDtype) -> int:
    return sum(plane.nbytes for plane in planes_of(part, dtype, 0, 1))


def _separated(parts: Parts, a: Architecture) -> Iterator[tuple[str, Weight, range]]:
    queries, keys = a.heads * a.head_dim, a.kv_heads * a.head_dim
    for name, part in parts.items():
        if name.startswith("qkv"):
            yield name.replace("qkv", "query"), part, range(queries)
            yield name.replace("qkv", "key"), part, range(queries, queries + keys)
            yield name.replace("qkv", "value"), part, range(queries + keys, part.rows)
        else:
            yield name, part, range(part.rows)


def _upload(
    part: Weight, rows: range, dtype: ServedDtype, device: str, report: Callable[[int], None]
) -> tuple[Tensor, ...]:
    first_row = planes_of(part, dtype, 0, 1)
    tensors = tuple(allocate(device, plane.dtype.name, len(rows), *plane.shape[1:]) for plane in first_row)
    step = 1 + _WEIGHTS_AT_ONCE // (part.columns or 1) if has_views(device) else len(rows)
    for start in rows[::step]:
        planes = planes_of(part, dtype, start, min(start + step, rows.stop))
        for tensor, plane in zip(tensors, planes, strict=True):
            write_at(tensor, start - rows.start, plane)
        report(sum(plane.nbytes for plane in planes))
    return tensors
