"""How fast a worker and its link to the broker are."""

from typing import Annotated

from msgspec import Meta, Struct

_Rate = Annotated[float, Meta(ge=1, le=1e20)]


class Speeds(Struct, frozen=True):
    """The speeds of a worker and of its link. The defaults are those of a modest machine on a wired network."""

    memory_bytes_per_second: _Rate = 2e10
    multiply_adds_per_second: _Rate = 1e11
    round_trip_seconds: Annotated[float, Meta(ge=0, le=1e3)] = 5e-4
    link_bytes_per_second: _Rate = 1e8
