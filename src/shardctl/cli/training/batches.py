"""Which examples a step takes, and how they are packed into micro-batches."""

import functools
import math
import random
from array import array
from collections.abc import Mapping

# More rows than this make no product faster, and only take memory.
ROOMY_TOKENS = 512
# What a pass costs whatever its size, in rows: every matrix is read and widened once.
_PASS_COST_ROWS = 48


def examples_of_step(step: int, batch_size: int, count: int, seed: int) -> list[int]:
    """Steps count from 1, and go through one shuffled epoch after another."""
    positions = range((step - 1) * batch_size, step * batch_size)
    return [_shuffled(count, seed, position // count)[position % count] for position in positions]


@functools.lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> "array[int]":
    """By `random` alone, whose numbers for a seed are the same in every version of Python."""
    generator = random.Random(f"{seed}/{epoch}")
    return array("q", sorted(range(count), key=lambda _: generator.random()))


def pack_evenly(indices: list[int], rows: Mapping[int, int], capacity: int, stages: int) -> list[list[int]]:
    """Deal examples out to micro-batches of like size, none with more than `capacity` rows.

    A step of m micro-batches takes as long as m + stages - 1 of them, each of total / m rows and the cost of a pass.
    """
    total = sum(rows[index] for index in indices)
    quickest = round(math.sqrt((stages - 1) * total / _PASS_COST_ROWS))
    count = min(max(quickest, math.ceil(total / capacity)), len(indices))
    batches: list[list[int]] = [[] for _ in range(count)]
    sizes = [0] * count
    for index in sorted(indices, key=lambda index: -rows[index]):
        emptiest = sizes.index(min(sizes))
        if sizes[emptiest] + rows[index] > capacity:
            emptiest = len(batches)
            batches.append([])
            sizes.append(0)
        batches[emptiest].append(index)
        sizes[emptiest] += rows[index]
    return batches
