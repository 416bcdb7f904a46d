"""Sums over a vocabulary, in two levels. On a processor MLX adds in one run, and float32 would lose the small terms."""

import mlx.core as mx

_BLOCK = 128


def row_totals(terms: mx.array) -> mx.array:
    """A column."""
    return _in_blocks(terms).sum(axis=2).sum(axis=1, keepdims=True)


def remaining_totals(terms: mx.array) -> mx.array:
    """For each term, the sum from there to the end of its row."""
    rows, columns = terms.shape
    within = mx.cumsum(_in_blocks(terms), axis=2, reverse=True)
    later_blocks = mx.cumsum(within[:, :, :1], axis=1, reverse=True, inclusive=False)
    return (within + later_blocks).reshape(rows, -1)[:, :columns]


def _in_blocks(terms: mx.array) -> mx.array:
    rows, columns = terms.shape
    if missing := -columns % _BLOCK:
        terms = mx.pad(terms, [(0, 0), (0, missing)])
    return terms.reshape(rows, -1, _BLOCK)
