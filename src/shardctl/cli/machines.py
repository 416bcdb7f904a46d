"""A file that describes machines, for planning a cluster that does not exist yet."""

import json
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from shardctl.broker.core.planning.costs import Machine
from shardctl.cli.text_files import decode_text
from shardctl.shared.byte_sizes import parse_bytes
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.speeds import Speeds

_Figure = Annotated[float, Meta(gt=0, le=1e9)]
_USUAL = Speeds()
_FORMAT = (
    'Each [[machines]] has a name and a memory such as "8GB", and may have a count, an engine (cpu, mlx or tinygrad), '
    "memory_gb_per_second, gflops, round_trip_ms and link_gbit_per_second."
)


class _Described(Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(min_length=1)]
    memory: str
    count: Annotated[int, Meta(ge=1, le=10_000)] = 1
    engine: Literal["cpu", "mlx", "tinygrad"] = "cpu"
    memory_gb_per_second: _Figure = _USUAL.memory_bytes_per_second / 1e9
    gflops: _Figure = 2 * _USUAL.multiply_adds_per_second / 1e9
    round_trip_ms: Annotated[float, Meta(ge=0, le=1e6)] = _USUAL.round_trip_seconds * 1e3
    link_gbit_per_second: _Figure = 8 * _USUAL.link_bytes_per_second / 1e9


class _File(Struct, forbid_unknown_fields=True):
    machines: Annotated[list[_Described], Meta(min_length=1)]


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


def _machines(each: _Described, path: Path) -> list[Machine]:
    try:
        memory = parse_bytes(" ".join(each.memory.split()))
    except InvalidRequestError as error:
        raise InvalidRequestError(f"The memory of {each.name!r} in {path}: {error}") from None
    rates = each.memory_gb_per_second * 1e9, each.gflops * 1e9 / 2
    speeds = Speeds(*rates, each.round_trip_ms / 1e3, each.link_gbit_per_second * 1e9 / 8)
    names = [each.name] if each.count == 1 else [f"{each.name}-{number}" for number in range(1, each.count + 1)]
    return [Machine(name, memory, speeds, each.engine, can_rank=each.engine != "tinygrad") for name in names]
