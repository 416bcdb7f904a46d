"""Cuts a ragged step into batches of rows, and describes each to the kernels."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tinygrad import UOp

from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.common.page_table import PAGE_TOKENS, pages_for
from shardctl.worker.engines.common.rope import frequencies
from shardctl.worker.engines.tinygrad.backend import allocate, write
from shardctl.worker.engines.tinygrad.kernels.loops import Count

# A quarter of the largest step, which leaves most of a shard's scratch memory to the scores.
BATCH_ROWS = 64


class Token(NamedTuple):
    position: int
    pages: Sequence[int]
    """Those of its sequence."""

    @property
    def visits(self) -> int:
        return self.position // PAGE_TOKENS + 1


class Batch:
    """Room on the device for up to `rows` tokens, of any sequences."""

    def __init__(self, spec: ShardSpec, device: str, rows: int) -> None:
        a, longest = spec.model.architecture, pages_for(spec.model.context)
        affordable = ShardSpec(spec.model, 0, 0).scratch_bytes // 2 // (4 * a.heads * PAGE_TOKENS)
        self._rows, self._visits = Count("rows", rows), Count("visits", max(min(affordable, rows * longest), longest))
        self.longest = Count("longest", longest)
        """The most visits that a row makes."""
        ropes = {a.rope_of(layer) for layer in range(spec.start, spec.end)}
        self._frequencies = {rope: frequencies(spec.model, rope) for rope in ropes}

        self.inputs = allocate(device, "int32", rows) if spec.is_first else allocate(device, "float32", rows, a.hidden)
        self.places = allocate(device, "int32", rows, 2)
        """Each row's position and first visit."""
        self.visits = allocate(device, "int32", self._visits.most, 2)
        """Each visit's row and page."""
        self.scores = allocate(device, "float32", self._visits.most, a.heads, PAGE_TOKENS)
        self.angles = {rope: allocate(device, "float32", rows, 2 * a.rotated_pairs(rope)) for rope in ropes}

    def cut(self, tokens: Sequence[Token]) -> Iterator[slice]:
        """Runs of tokens that fit. Any cut will do, since a token looks only at those before it."""
        start = visits = 0
        for index, token in enumerate(tokens):
            if index - start == self._rows.most or visits + token.visits > self._visits.most:
                yield slice(start, index)
                start, visits = index, 0
            visits += token.visits
        if tokens:
            yield slice(start, len(tokens))

    def fill(self, tokens: Sequence[Token], inputs: NDArray[Any]) -> tuple[UOp, ...]:
        """Return the counts to run a program with."""
        positions = np.array([token.position for token in tokens])
        visits = np.array([token.visits for token in tokens])
        pages = np.concatenate([token.pages[: token.visits] for token in tokens])
        write(self.inputs, inputs)
        write(self.places, np.column_stack([positions, visits.cumsum() - visits]))
        write(self.visits, np.column_stack([np.arange(len(tokens)).repeat(visits), pages]))
        # On the host, because a GPU's sine is coarse far from 0.
        for rope, each in self._frequencies.items():
            radians = np.outer(positions.astype(np.float32), each)
            write(self.angles[rope], rope.magnitude * np.hstack([np.cos(radians), np.sin(radians)]))
        return self._rows.of(len(tokens)), self._visits.of(len(pages)), self.longest.of(int(visits.max()))
