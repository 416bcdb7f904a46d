"""A file that describes machines, for planning a cluster that does not exist yet."""

import json
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from shardctl.broker.core.planning.plan import Machine
from shardctl.cli.text_files import decode_text
from shardctl.shared.byte_sizes import parse_bytes
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.speeds import Speeds
from shardctl.worker.engines import ENGINES, support_of

_Figure = Annotated[float, Meta(gt=0, le=1e9)]
_USUAL = Speeds()
_FORMAT = (
    'Each [[machines]] has a name and a memory such as "8GB", and may have a count, an engine '
    f"({', '.join(sorted(ENGINES))}), memory_gb_per_second, gflops, round_trip_ms and link_gbit_per_second."
)


class _MachineEntry(Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(min_length=1)]
    memory: str
    count: Annotated[int, Meta(ge=1, le=10_000)] = 1
    engine: str = "cpu"
    memory_gb_per_second: _Figure = _USUAL.memory_bytes_per_second / 1e9
    gflops: _Figure = 2 * _USUAL.multiply_adds_per_second / 1e9
    round_trip_ms: Annotated[float, Meta(ge=0, le=1e6)] = _USUAL.round_trip_seconds * 1e3
    link_gbit_per_second: _Figure = 8 * _USUAL.link_bytes_per_second / 1e9


class _File(Struct, forbid_unknown_fields=True):
    machines: Annotated[list[_MachineEntry], Meta(min_length=1)]


def read_machines(path: Path) -> list[Machine]:
    """TOML, or the same in JSON."""
    try:
        text = decode_text(path.read_bytes(), str(path))
        content = json.loads(text) if re.match(r"\s*(\{|\[\s*\{)", text) else tomllib.loads(text)
        described = msgspec.convert(
            {"machines": content} if isinstance(content, list) else content, _File, strict=False
        )
    except OSError as error:
        raise InvalidRequestError(f"{path} cannot be read: {error.strerror}.") from None
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"{path} does not describe machines: {error}. {_FORMAT}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{path} is neither TOML nor JSON: {error}.") from None
    machines = [machine for each in described.machines for machine in _machines(each, path)]
    ((name, count),) = Counter(machine.name for machine in machines).most_common(1)
    if count > 1:
        raise InvalidRequestError(f"{count} machines in {path} have the same name, {name!r}.")
    return machines


def _machines(each: _MachineEntry, path: Path) -> list[Machine]:
    try:
        memory = parse_bytes(" ".join(each.memory.split()))
    except InvalidRequestError as error:
        raise InvalidRequestError(f"The memory of {each.name!r} in {path}: {error}") from None
    if each.engine not in ENGINES:
        raise InvalidRequestError(f"The engine of {each.name!r} in {path} is {each.engine!r}. {_FORMAT}")
    speeds = Speeds(
        memory_bytes_per_second=each.memory_gb_per_second * 1e9,
        multiply_adds_per_second=each.gflops * 1e9 / 2,
        round_trip_seconds=each.round_trip_ms / 1e3,
        link_bytes_per_second=each.link_gbit_per_second * 1e9 / 8,
    )
    support = support_of(each.engine)
    names = [each.name] if each.count == 1 else [f"{each.name}-{number}" for number in range(1, each.count + 1)]
    return [
        Machine(
            name, memory, speeds, each.engine, support.limits, support.slicing, encoding_sizes=support.encoding_sizes
        )
        for name in names
    ]
