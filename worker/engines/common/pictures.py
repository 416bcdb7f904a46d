"""What pictures change in a step of the language model: embeddings, what a row sees, and how it is rotated."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.blocks import Attention
from shardctl.shared.models.rope import ROPE_AXES
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.steps import Span, TileRows


class PictureInputs(NamedTuple):
    """The part of `StepInputs` that comes from pictures. Each method also holds for a step without any."""

    tile_rows: Sequence[TileRows] = ()
    rope_positions: NDArray[np.int32] | None = None

    @property
    def is_empty(self) -> bool:
        return not self.tile_rows and self.rope_positions is None

    @property
    def rows(self) -> list[int]:
        """Those of the step that stand for a picture."""
        return [row for tile in self.tile_rows for row in range(tile.row, tile.row + tile.count)]

    def embeddings(self, width: int) -> NDArray[np.float32]:
        """One for each of `rows`, on a stage that embeds."""
        return np.frombuffer(b"".join(tile.hidden for tile in self.tile_rows), "<f4").reshape(-1, width)

    def rotated_by(self, positions: Sequence[int]) -> NDArray[np.int32]:
        """Each row's time, height and width, given its position in its sequence."""
        if self.rope_positions is not None:
            return self.rope_positions
        return np.array(positions, np.int32).repeat(ROPE_AXES).reshape(-1, ROPE_AXES)

    def last_seen(self, positions: Sequence[int]) -> list[int]:
        """The last position that each row sees in a layer that `looks_ahead`: its own, or that of its tile's end."""
        last_seen = list(positions)
        for tile in self.tile_rows:
            end = tile.row + tile.count
            last_seen[tile.row : end] = [positions[end - 1]] * tile.count
        return last_seen


NO_PICTURES = PictureInputs()


def positions_of(spans: Sequence[Span]) -> list[int]:
    """Each row's place in its sequence."""
    return [position for span in spans for position in range(span.start, span.start + span.count)]


def looks_ahead(spec: ShardSpec, block: Attention) -> bool:
    """Whether a row of a tile sees the tile's later rows too. A window bounds only how far it looks back."""
    tower = spec.model.tower
    return tower is not None and tower.is_bidirectional and not block.always_causal


def without_placeholders(spec: ShardSpec, tokens: NDArray[np.int32], pictures: PictureInputs) -> NDArray[np.int32]:
    """The ids to look up. A placeholder may be outside the vocabulary, and per-layer embeddings take it for padding."""
    if not pictures.tile_rows:
        return tokens
    layer_embedding = spec.model.architecture.layers[spec.start].embedding
    tokens = tokens.copy()
    tokens[pictures.rows] = layer_embedding.pad_token if layer_embedding else 0
    return tokens
