"""Cuts a ragged step into batches of rows, and describes each to the kernels."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from tinygrad import UOp

from shardctl.shared.models.blocks import Attention
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.common.page_table import PAGE_TOKENS, pages_for
from shardctl.worker.engines.common.rope import frequencies
from shardctl.worker.engines.tinygrad.backend import allocate, write
from shardctl.worker.engines.tinygrad.kernels.loops import SymbolicCount

# A quarter of the largest step, which leaves most of a shard's scratch memory to the scores.
BATCH_ROWS = 64


class BatchRow(NamedTuple):
    """Where one token of a step stands."""

    position: int
    pages: Sequence[int]  # those of its sequence

    @property
    def visits(self) -> int:
        """The number of pages that its attention looks at."""
        return self.position // PAGE_TOKENS + 1


class DeviceBatch:
    """Room on the device for up to `rows` tokens, of any sequences."""

    def __init__(self, spec: ShardSpec, device: str, rows: int) -> None:
        longest = pages_for(spec.model.context)
        attentions = {layer.mixer for layer in spec.layers.values() if isinstance(layer.mixer, Attention)}
        head_counts = {block.heads for block in attentions}
        room_for_scores = replace(spec, start=0, end=0).scratch_bytes // 2
        affordable_visits = room_for_scores // (4 * max(sum(head_counts), 1) * PAGE_TOKENS)
        self._rows = SymbolicCount("rows", rows)
        self._visits = SymbolicCount("visits", max(min(affordable_visits, rows * longest), longest))
        self.longest = SymbolicCount("longest", longest)  # the most visits that a row makes

        hidden = spec.model.architecture.hidden
        self.inputs = allocate(device, "int32", rows) if spec.is_first else allocate(device, "float32", rows, hidden)
        self.places = allocate(device, "int32", rows, 2)  # each row's position and first visit
        self.visits = allocate(device, "int32", self._visits.most, 2)  # each visit's row and page
        # By the number of heads.
        self.scores = {
            heads: allocate(device, "float32", self._visits.most, heads, PAGE_TOKENS) for heads in head_counts
        }
        ropes = {(block.rope, block.head_dim) for block in attentions}
        # Both by rope and head size.
        self._frequencies = {(rope, size): frequencies(rope, size, spec.model.context) for rope, size in ropes}
        self.angles = {(rope, size): allocate(device, "float32", rows, 2 * rope.pairs(size)) for rope, size in ropes}

    def cut(self, tokens: Sequence[BatchRow]) -> Iterator[slice]:
        """Runs of tokens that fit. Any cut will do, since a token looks only at those before it."""
        start = visits = 0
        for index, token in enumerate(tokens):
            if index - start == self._rows.most or visits + token.visits > self._visits.most:
                yield slice(start, index)
                start = index
                visits = 0
            visits += token.visits
        if tokens:
            yield slice(start, len(tokens))

    def fill(self, tokens: Sequence[BatchRow], inputs: NDArray[Any]) -> tuple[UOp, ...]:
        """Return the counts to run a program with."""
        positions = np.array([token.position for token in tokens])
        visits = np.array([token.visits for token in tokens])
        pages = np.concatenate([token.pages[: token.visits] for token in tokens])
        write(self.inputs, inputs)
        write(self.places, np.column_stack([positions, visits.cumsum() - visits]))
        write(self.visits, np.column_stack([np.arange(len(tokens)).repeat(visits), pages]))
        # On the host, because a GPU's sine is coarse far from 0.
        for (rope, size), each in self._frequencies.items():
            radians = np.outer(positions.astype(np.float32), each)
            write(self.angles[rope, size], rope.magnitude * np.hstack([np.cos(radians), np.sin(radians)]))
        return self._rows.of(len(tokens)), self._visits.of(len(pages)), self.longest.of(int(visits.max()))
