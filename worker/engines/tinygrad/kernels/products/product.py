"""What a launch computes, and what the two kinds of kernel have in common."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from shardctl.shared.models.blocks import Activation, ClampedSwiglu
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels.elementwise import Residual, activated
from shardctl.worker.engines.tinygrad.kernels.products.matrix import DeviceMatrix
from shardctl.worker.engines.tinygrad.kernels.products.rows import RowBlock, Rows
from shardctl.worker.engines.tinygrad.language import Array, Index, Value

# About one for each multiprocessor of the largest cards, at the sizes that models have.
ENOUGH_GROUPS = 128


@dataclass(frozen=True)
class Term:
    """A matrix, with what is added to its sums."""

    matrix: DeviceMatrix
    bias: Array | None
    addend: Array | None  # an adapter's part, for each slot


@dataclass(frozen=True)
class Product:
    """One result of a launch. Its arrays have a row for each slot."""

    out: Array
    terms: tuple[Term, ...]  # one, or a gate and an up
    activation: Activation | ClampedSwiglu | None
    residual: Residual | None

    @property
    def outputs(self) -> int:
        return self.out.shape[1]

    def matrix_row(self, block: RowBlock, output: Value) -> Value:
        """Beyond the last output it is that one's again, so that every thread has something to read."""
        return k.minimum(output, self.outputs - 1) + block.matrix * self.outputs

    def finish(self, sums: Sequence[Value], block: RowBlock, slot: Value, output: Value) -> None:
        """Store an output, given the sum of each term."""
        values = []
        for value, term in zip(sums, self.terms, strict=True):
            if term.bias:
                value += term.bias[output + block.matrix * self.outputs]
            values.append(value + term.addend[slot, output] if term.addend else value)
        result = activated(*values, activation=self.activation) if self.activation else values[0]
        self.out[slot, output] = self.residual.plus(result, slot, output) if self.residual else result


def likely_groups(products: Sequence[Product], rows: Rows, matrix_rows: int) -> int:
    """How many have work if each reads so many rows of weights, and half of the blocks are in use."""
    return sum(-(-each.outputs * len(each.terms) // matrix_rows) for each in products) * -(-rows.blocks // 2)


def begin_groups(
    products: Sequence[Product], rows: Rows, threads: int, outputs: int
) -> Iterator[tuple[Product, RowBlock, Value]]:
    """Begin a kernel whose groups each compute so many outputs for one block. Yields a group's first output.

    Groups that read the same weights are neighbours, so that all but the first find them in the cache.
    """
    counts = [-(-product.outputs // outputs) for product in products]
    if k.features().has_threads:
        group, index = k.grid(sum(counts), rows.blocks, threads=threads)
        block = rows.begin(index)
    else:  # these are loops, and an empty block should cost nothing
        block = rows.begin(*k.grid(rows.blocks, threads=1))
        (group,) = k.grid(sum(counts), threads=1)
    if len(products) == 1:
        yield products[0], block, group * outputs
        return
    for product, count in zip(products, counts, strict=True):
        with k.when((group >= 0) & (group < count)):
            yield product, block, k.maximum(group, 0) * outputs
        group -= count


class Prefetch:
    """The words of a loop's next step, which are on their way from memory while it computes this one."""

    def __init__(self, fetch: Callable[[Value], list[Value]], steps: int) -> None:
        self._fetch = fetch
        self._steps = steps
        first = fetch(k.constant(0))
        self._held = k.registers(k.WORD, len(first))
        self._hold(first)

    def words(self) -> list[Value]:
        return [self._held[index] for index in range(self._held.size)]

    def advance(self, step: Value) -> None:
        """Ask for the words that follow those of this step.

        Without both the branch and `keep_order`, the loads end up at the end of the step, where nothing hides them.
        """
        if self._steps > 1:
            with k.when(step < self._steps - 1):
                self._hold(self._fetch(step + 1))
            k.keep_order()

    def _hold(self, words: list[Value]) -> None:
        for index, word in enumerate(words):
            self._held[index] = word


def capped(index: Value, end: int, size: int) -> Value:
    """An index below `end`, brought below `size`."""
    return index if end <= size else k.minimum(index, size - 1)


def input_row(slot: Index, slots: int, inputs: int) -> Index:
    """The choices of a row may share one row of inputs."""
    return slot // (slots // inputs)
