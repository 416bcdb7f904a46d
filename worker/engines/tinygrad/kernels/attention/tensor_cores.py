"""Attention on tensor cores, for prompts and for single tokens alike.

A warp works alone, on a tile of 16 queries that share their keys: some heads of a few consecutive rows of one span.
It takes 16 tokens at a time, straight from the cache. The order of the dimensions in a tile is free, so each lane takes
those that it can load 16 bytes at a time. `multiply_tiles` says which lane holds what: here its g is `_line`, and
its t is twice `_place`.
"""

import math
from typing import NamedTuple

from shardctl.worker.engines.common.page_table import PAGE_TOKENS
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels.attention.heads import Heads, Softmax
from shardctl.worker.engines.tinygrad.kernels.attention.stretches import Results, Stretch, merge
from shardctl.worker.engines.tinygrad.kernels.spans import Visibility
from shardctl.worker.engines.tinygrad.language import Array, Index, Value
from shardctl.worker.engines.tinygrad.memory import result_for

_TILE = 16
_TILE_WORDS = _TILE // 2
_LINES = 8
_PLACES = 4
_MOST_WARPS = 8
# What a warp's registers have room for. Longer queries wait in shared memory, and several warps divide longer values.
_MOST_QUERY_WORDS = 64
_MOST_VALUE_WORDS = 64


class _Query(NamedTuple):
    """One of the two queries of a tile that a lane works on."""

    row: Value
    head: Value
    is_real: Value  # if not, it only fills the tile up, and repeats another


def fit(heads: Heads) -> bool:
    return heads.key_words % _TILE_WORDS == 0 and heads.value_words % _TILE_WORDS == 0


def attend(
    results: Results, queries: Array, cache: Array, seen: Visibility, sinks: Array | None, heads: Heads
) -> Array:
    """A few stretches go to the warps of one group, which merges them itself and so spares a launch."""
    # The emulator cannot give each warp a loop of its own length.
    is_possible = heads.key_words <= _MOST_QUERY_WORDS and not k.features_of(queries.device).is_emulated
    is_merged_inside = is_possible and 1 < results.stretches <= _MOST_WARPS
    out = result_for(queries, heads.queries, 2 * heads.value_words) if is_merged_inside else None
    _attend_tiles(out, results, queries, cache, seen, sinks, heads)
    return out.reshape(out.shape[0], -1) if out else merge(results)


@k.kernel
def _attend_tiles(
    out: Array | None,
    results: Results,
    queries: Array,
    cache: Array,
    seen: Visibility,
    sinks: Array | None,
    heads: Heads,
) -> None:
    together = heads.together(_TILE)
    tile_rows = _TILE // together
    words = max(
        size for size in range(_TILE_WORDS, _MOST_VALUE_WORDS + 1, _TILE_WORDS) if heads.value_words % size == 0
    )
    warps = results.stretches if out else 1
    sizes = heads.queries // together, heads.value_words // words, results.stretches // warps
    row, bundle, part, number = k.grid_of_rows(queries, *sizes, threads=32 * warps)
    if out:
        number = k.warp()
    span = seen.spans.of_row(row)
    k.only_if(((row - span.first_row) % tile_rows).eq(0))
    last_row = k.minimum(row + tile_rows, span.first_row + span.rows) - 1
    first, last = seen.first_seen(row), seen.last_seen[last_row]
    stretch = Stretch.of(number, results.stretches, first, last)
    if not out:
        k.only_if(number < stretch.used)

    first_head = bundle * together
    own = []
    for line in _line(), _line() + _LINES:
        own_row = row + line // together
        own.append(_Query(k.minimum(own_row, last_row), first_head + line % together, own_row <= last_row))
    tile = _query_tile(queries, own, heads)
    bounds = [(seen.first_seen(query.row), seen.last_seen[query.row]) for query in own]
    softmaxes = [Softmax(sinks, query.head, number, _place().eq(0)) for query in own]
    at_once = math.gcd(words // _LINES, 4)
    sums = k.registers(k.FLOAT, words // _LINES // at_once, at_once, 2, 4, fill=0.0)

    for block in k.loop(stretch.blocks(_TILE)):
        start = stretch.start + block * _TILE
        page = seen.page(cache, span.sequence, start)

        def token(index: Index, start: Value = start, page: Array = page) -> Array:
            """The rest of a page holds anything, even NaN, so a token that no query sees is swapped for one that is."""
            return page.at((start + index).clip(first, last) % PAGE_TOKENS)

        # A lane has the scores of these tokens, and then supplies their values.
        held = [2 * _place() + each for each in (0, 1, _LINES, _LINES + 1)]
        values = _load_values([token(each) for each in held], heads.value_start(first_head) + part * words, sums)
        dots = _dots(tile, [token(_line()), token(_line() + _LINES)], heads.key_start(first_head))
        weights = []
        for which, (softmax, (own_first, own_last)) in enumerate(zip(softmaxes, bounds, strict=True)):
            scores = []
            for index, each in enumerate(held):
                is_seen = (start + each >= own_first) & (start + each <= own_last)
                scores.append(k.where(is_seen, dots[index // 2, which * 2 + index % 2] * heads.scale, -math.inf))
            highest = k.maximum(k.maximum(scores[0], scores[1]), k.maximum(scores[2], scores[3]))
            _shrink(sums, which, softmax.rise_to(k.warp_max(highest, _PLACES)))
            weights.append([softmax.weigh(score) for score in scores])
        _mix(sums, [k.pack_halves(*weights[which][pair : pair + 2]) for pair in (0, 2) for which in (0, 1)], values)

    for which, (query, softmax) in enumerate(zip(own, softmaxes, strict=True)):
        total = k.warp_sum(softmax.total.value, _PLACES)
        with k.when(query.is_real):
            place = query.row, query.head, number
            results.store_softmax(place, softmax.peak.value, total, stretch.used)
            _store(results, place, sums, which, part * words, total)
    if out:
        k.barrier()
        for output in k.spread((last_row + 1 - row) * together * 2 * words):
            line, dim = output // (2 * words), part * 2 * words + output % (2 * words)
            own_row, head = row + line // together, first_head + line % together
            out[own_row, head, dim] = results.merged(own_row, head, dim)


def _line() -> Value:
    return k.lane() // _PLACES


def _place() -> Value:
    return k.lane() % _PLACES


def _query_tile(queries: Array, own: list[_Query], heads: Heads) -> Array:
    """As float16s, by load, query and word. A lane has the dimensions that it will load of each key."""
    at_once = math.gcd(heads.key_words // _PLACES, 4)
    shape = heads.key_words // _PLACES // at_once, 2, at_once
    if heads.key_words <= _MOST_QUERY_WORDS:
        tile = k.registers(k.WORD, *shape)
    else:  # an odd distance between lanes keeps them in different banks
        tile = k.shared(k.WORD, k.lanes(), math.prod(shape) + 1).at(k.lane()).reshape(*shape)
    for load in k.loop(shape[0], unroll=shape[0]):
        for which, query in enumerate(own):
            for word in range(0, at_once, 2):
                dims = queries.load((query.row, query.head, 2 * ((load * _PLACES + _place()) * at_once + word)), 4)
                tile[load, which, word] = k.pack_halves(*dims[:2])
                tile[load, which, word + 1] = k.pack_halves(*dims[2:])
    return tile


def _dots(tile: Array, tokens: list[Array], key_start: Value) -> Array:
    """Of the queries with the keys of two runs of 8 tokens, of which this lane loads one each."""
    loads, _, at_once = tile.shape
    dots = k.registers(k.FLOAT, 2, 4, fill=0.0)
    for load in k.loop(loads, unroll=loads if loads * at_once * _PLACES <= _MOST_QUERY_WORDS else 4):
        keys = [token.load(key_start + (load * _PLACES + _place()) * at_once, at_once) for token in tokens]
        for word in range(0, at_once, 2):
            left = [tile[load, which, word + later] for later in (0, 1) for which in (0, 1)]
            for run, key in enumerate(keys):
                k.multiply_tiles(dots.at(run), left, key[word : word + 2])
    return dots


def _load_values(tokens: list[Array], value_start: Value, sums: Array) -> Array:
    """By load, token and word. They are loaded before the scores are known, so that both loads wait together."""
    loads, at_once, *_ = sums.shape
    values = k.registers(k.WORD, loads, len(tokens), at_once)
    for load in k.loop(loads, unroll=loads):
        for index, token in enumerate(tokens):
            for word, value in enumerate(token.load(value_start + (load * _LINES + _line()) * at_once, at_once)):
                values[load, index, word] = value
    k.keep_order()
    return values


def _shrink(sums: Array, which: int, factor: Value) -> None:
    """Those of one of the lane's queries."""
    tiles = sums.reshape(-1, 2, 2)
    for index in k.loop(tiles.shape[0], unroll=tiles.shape[0]):
        for column in range(2):
            tiles[index, which, column] *= factor


def _mix(sums: Array, weights: list[Value], values: Array) -> None:
    """The cache pairs neighbouring dimensions and a tile pairs neighbouring tokens, so two words swap halves."""
    loads, at_once, *_ = sums.shape
    for load in k.loop(loads, unroll=loads):
        for word in k.loop(at_once, unroll=at_once):
            pairs = [(values[load, token, word], values[load, token + 1, word]) for token in (0, 2)]
            k.multiply_tiles(sums.at(load, word, 0), weights, [one & 0xFFFF | other << 16 for one, other in pairs])
            k.multiply_tiles(sums.at(load, word, 1), weights, [one >> 16 | other & 0xFFFF0000 for one, other in pairs])


def _store(
    results: Results, place: tuple[Value, Value, Value], sums: Array, which: int, first_word: Value, total: Value
) -> None:
    """A tile's column has the words that the lanes of that line loaded."""
    loads, at_once, *_ = sums.shape
    for load in k.loop(loads, unroll=loads):
        for column in range(2):
            for word in k.loop(at_once, unroll=at_once):
                dim = 2 * (first_word + (load * _LINES + 2 * _place() + column) * at_once + word)
                results.store_values(place, dim, [sums[load, word, half, 2 * which + column] for half in (0, 1)], total)
