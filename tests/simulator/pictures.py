"""Toy pictures: their files, the tiles that they become, and the rows that a toy tower makes of those."""

from array import array
from typing import NamedTuple

import numpy as np

from shardctl.broker.core.interfaces import PromptTile
from shardctl.shared.models.vision.tower import Tower
from shardctl.shared.protocol.steps import Tile

PLACEHOLDER = 1
MAX_ROWS = 9
POISONED = 255  # the content on which the tower raises


class Picture(NamedTuple):
    """It is one tile. Its file says where in the prompt it lies."""

    start: int
    rows: int
    content: int

    @property
    def end(self):
        return self.start + self.rows

    @property
    def tile(self):
        pixels = bytes([self.rows, self.content])
        return PromptTile(self.start, self.rows, pixels, Tile(self.rows, 1, pixels))


def toy_tower(is_bidirectional):
    return Tower("toy", patch=1, merge=1, max_rows=MAX_ROWS, is_bidirectional=is_bidirectional)


def tile_values(rows, content):
    return [100 + hash((rows, content, row)) % 1_000_000 for row in range(rows)]


def rope_positions(length, pictures):
    """Three for each row. A tile is two rows wide, and the text goes on from its highest."""
    positions = []
    for picture in [*pictures, Picture(length, 0, 0)]:
        first = max(positions, default=-1) + 1
        text_rows = picture.start - len(positions) // 3
        positions += [first + row for row in range(text_rows) for _ in range(3)]
        first += text_rows
        positions += [each for row in range(picture.rows) for each in (first, first + row // 2, first + row % 2)]
    return array("i", positions)


def seen_with(value, rows_seen_after, rotation, position):
    """A row's input, changed by the later rows that it sees, and by a rotation that is not that of its position."""
    if not rows_seen_after and list(rotation) == [position] * 3:
        return value
    return 100 + hash((value, rows_seen_after, *rotation)) % 1_000_000


def expected_input(token, position, pictures, tower):
    """That of the first layer. Only a causal toy has other positions."""
    rotation = [position] * 3
    if not tower.is_bidirectional:
        rotation = rope_positions(max(position + 1, pictures[-1].end), pictures)[3 * position :][:3]
    for picture in pictures:
        if picture.start <= position < picture.end:
            value = tile_values(picture.rows, picture.content)[position - picture.start]
            return seen_with(value, tower.is_bidirectional * (picture.end - position - 1), rotation, position)
    return seen_with(token, 0, rotation, position)


def step_inputs(inputs, tower):
    """The same, from what a step brings."""
    values = inputs.tokens.tolist()
    seen_after = [0] * len(values)
    for rows in inputs.tile_rows:
        values[rows.row : rows.row + rows.count] = map(int, np.frombuffer(rows.hidden, "<f4"))
        if tower.is_bidirectional:
            seen_after[rows.row : rows.row + rows.count] = reversed(range(rows.count))
    positions = [position for span in inputs.spans for position in range(span.start, span.start + span.count)]
    given = inputs.rope_positions
    rotations = [[position] * 3 for position in positions] if given is None else given.tolist()
    return [seen_with(*row) for row in zip(values, seen_after, rotations, positions, strict=True)]


class ToyTower:
    def __init__(self, encoded):
        self._encoded = encoded

    def encode(self, tile):
        rows, content = tile.pixels
        if content == POISONED:
            raise FloatingPointError("poisoned")
        self._encoded.append(tile)
        return np.array(tile_values(rows, content), "<f4").reshape(-1, 1)

    def close(self):
        pass
