"""A step as the kernels see it: rows of tokens, which belong to spans of sequences."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.blocks import Attention, GatedDelta, LatentAttention
from shardctl.shared.models.rope import ROPE_AXES, Rope
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines.common.pictures import PictureInputs, looks_ahead, positions_of
from shardctl.worker.engines.common.rope import frequencies
from shardctl.worker.engines.common.shard import Tokens
from shardctl.worker.engines.tinygrad.kernels.rope import Frequencies, angles_of
from shardctl.worker.engines.tinygrad.kernels.spans import DeviceSpans, Visibility
from shardctl.worker.engines.tinygrad.kv_cache import DeviceCache
from shardctl.worker.engines.tinygrad.language import FLOAT, INT, Array
from shardctl.worker.engines.tinygrad.memory import Packet, allocate, upload, write_some

# By rope and by the size of the heads that it turns.
Angles = dict[tuple[Rope, int], Array]


class DeviceTiles(NamedTuple):
    """The rows of a batch that stand for pictures."""

    places: Array  # each row's place among the embeddings, or -1
    embeddings: Array


class DeviceBatch:
    """Room on the device for a step of up to `rows` tokens. All but hidden states and pictures travel in the packet."""

    def __init__(self, spec: ShardSpec, cache: DeviceCache, packet: Packet, rows: int) -> None:
        self._spec = spec
        self._cache = cache
        self._packet = packet
        mixers = dict.fromkeys(layer.mixer for layer in spec.layers.values())
        self._is_recurrent = any(isinstance(block, GatedDelta) for block in mixers)
        self._ropes = {key: self._rope_table(*key) for key in dict.fromkeys(map(_rope_of, mixers)) if key}

        count = packet.reserve(INT, 1)
        width = spec.model.architecture.hidden
        self.tokens = packet.reserve(INT, rows, count=count)
        self.positions = packet.reserve(INT, rows, count=count)
        self.hidden = None if spec.is_first else allocate(packet.device, FLOAT, rows, width, count=count)
        # The rows that go on to the head.
        self.output_rows = packet.reserve(INT, min(rows, spec.limits.sampled_rows), count=packet.reserve(INT, 1))
        most_spans = min(rows, spec.limits.sequences)
        self.spans = DeviceSpans(
            table=packet.reserve(INT, most_spans, DeviceSpans.FIELDS, count=packet.reserve(INT, 1)),
            of_rows=packet.reserve(INT, rows, count=count),
        )

        # Only pictures make these differ from the positions.
        has_pictures = spec.model.tower is not None
        has_axes = has_pictures or any(rope.sections for rope, _ in self._ropes)
        self._last_seen = packet.reserve(INT, rows, count=count) if has_pictures else None
        self._rotated_by = packet.reserve(INT, rows, ROPE_AXES, count=count) if has_axes else None
        self.tiles = None
        if has_pictures and spec.embeds:
            self.tiles = DeviceTiles(packet.reserve(INT, rows), allocate(packet.device, FLOAT, rows, width))

    def angles(self) -> Angles:
        """Launch the kernels that compute them."""
        positions = self._rotated_by or self.positions.reshape(-1, 1)
        return {key: angles_of(positions, table) for key, table in self._ropes.items()}

    def visibility(self, block: Attention | LatentAttention) -> Visibility:
        context = self._spec.model.context
        sees_ahead = isinstance(block, Attention) and looks_ahead(self._spec, block)
        return Visibility(
            spans=self.spans,
            pages=self._cache.page_lists[block.held_window(context)].array,
            positions=self.positions,
            last_seen=self._last_seen if sees_ahead and self._last_seen else self.positions,
            window=min(block.window or context, context) if isinstance(block, Attention) else context,
        )

    def fill(
        self,
        spans: Sequence[Span],
        tokens: Tokens | None,
        hidden: NDArray[np.float32] | None,
        output_rows: Sequence[int],
        pictures: PictureInputs,
    ) -> None:
        """It leaves the packet to be sent."""
        spans = [span for span in spans if span.count]
        positions = positions_of(spans)
        self._set(self.positions, positions)
        self._set(self.output_rows, output_rows)
        self._fill_spans(spans)
        if tokens is not None:
            self._packet.set(self.tokens, tokens)
        if self.hidden and hidden is not None:
            write_some(self.hidden, hidden)
        if self._last_seen:
            self._packet.set(self._last_seen, pictures.last_seen(positions))
        if self._rotated_by:
            self._packet.set(self._rotated_by, pictures.rotated_by(positions))
        if self.tiles:
            self._fill_tiles(self.tiles, pictures, len(positions))

    def _fill_spans(self, spans: Sequence[Span]) -> None:
        counts = [span.count for span in spans]
        entries = [
            DeviceSpans.entry(
                first_row=end - span.count,
                rows=span.count,
                start=span.start,
                sequence=self._cache.publish_pages(span.handle),
                slot=self._cache.slot(span.handle) if self._is_recurrent else 0,
            )
            for span, end in zip(spans, accumulate(counts), strict=True)
        ]
        self._set(self.spans.table, entries)
        self._packet.set(self.spans.of_rows, np.arange(len(spans)).repeat(counts))

    def _fill_tiles(self, tiles: DeviceTiles, pictures: PictureInputs, rows: int) -> None:
        places = np.full(rows, -1)
        if tile_rows := pictures.rows:
            places[tile_rows] = range(len(tile_rows))
            write_some(tiles.embeddings, pictures.embeddings(tiles.embeddings.shape[1]))
        self._packet.set(tiles.places, places)

    def _set(self, array: Array, rows: Sequence[int] | Sequence[Sequence[int]]) -> None:
        """Its rows, and how many are in use."""
        assert array.count
        self._packet.set(array.count, len(rows))
        self._packet.set(array, np.array(rows))

    def _rope_table(self, rope: Rope, size: int) -> Frequencies:
        device = self._packet.device
        return Frequencies(
            frequencies=upload(device, FLOAT, frequencies(rope, size, self._spec.model.context)),
            axes=upload(device, INT, np.array(rope.axes(size))),
            magnitude=rope.magnitude,
        )


def _rope_of(block: object) -> tuple[Rope, int] | None:
    if isinstance(block, Attention):
        return block.rope, block.head_dim
    return (block.rope, block.rope_dim) if isinstance(block, LatentAttention) else None
