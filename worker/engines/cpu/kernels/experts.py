"""A mixture of experts. Each choice of each token gets a slot among those of the same expert, which then form tiles."""

from typing import NamedTuple

from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.kernels.products import ProductJob, ProductSlice, multiply_slice
from shardctl.worker.engines.cpu.kernels.rowwise import encode_row, softmax
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.memory import load, store
from shardctl.worker.engines.cpu.simd.target import TILE_HEIGHT
from shardctl.worker.engines.cpu.simd.vectors import fma, splat


class ExpertRouting(NamedTuple):
    """Which experts each row of a step has chosen, and in which slots. `route` and `assign_slots` fill it in."""

    rows: Pointer  # their number
    experts: int
    active: int  # the choices that each row makes
    is_normalised: bool  # whether a row's weights are scaled to add up to 1
    scores: Rows  # the router's output
    chosen: Pointer  # for each choice of each row, its expert
    weights: Pointer  # for each choice, its share of the result
    slots: Pointer  # for each choice, its row in the experts' buffers
    first_slots: Pointer  # for each expert
    slots_taken: Pointer  # for each expert
    busy: Pointer  # the experts that have any rows
    chunks_each: Pointer  # for each of the two products, the chunks of one expert
    chunks: Pointer  # for each of the two products, the chunks of this step


class DispatchJob(NamedTuple):
    """The arguments of `dispatch`, which copies each token's row to the slots of its choices."""

    routing: ExpertRouting
    source: Rows  # by token
    target: Rows  # by slot
    width: int


class CombineJob(NamedTuple):
    """The arguments of `combine`, which gathers each token's results from the slots of its choices."""

    routing: ExpertRouting
    source: Rows  # by slot
    target: Rows  # by token
    width: int
    accumulate: bool  # whether the sum is added to the target, or replaces it


class ExpertProductJob(NamedTuple):
    """The arguments of `multiply_experts`, which multiplies each expert's slots by its own matrix."""

    routing: ExpertRouting
    product: ProductJob  # its weights are those of all experts, stacked


def route(job: ExpertRouting, row: int, thread: int) -> None:
    """Choose a row's experts and their weights. Among equal scores, the lower expert goes first."""
    scores = job.scores.data + row * job.scores.stride
    padded = (job.experts + LANES - 1) // LANES * LANES
    softmax(scores, 0, 0, job.experts, padded, 1.0)
    choices = range(row * job.active, (row + 1) * job.active)
    kept = 0.0
    for choice in choices:
        best = 0
        for expert in range(1, job.experts):
            best = expert if scores[expert] > scores[best] else best
        job.chosen[choice] = best
        job.weights[choice] = scores[best]
        kept += scores[best]
        scores[best] = -1.0
    for choice in choices:
        job.weights[choice] /= kept if job.is_normalised else scores[padded]


def assign_slots(job: ExpertRouting, chunk: int, thread: int) -> None:
    """Each expert starts a new tile, since a product writes whole tiles."""
    choices = job.rows[0] * job.active
    for expert in range(job.experts):
        job.slots_taken[expert] = 0
    for choice in range(choices):
        job.slots[choice] = job.slots_taken[job.chosen[choice]]
        job.slots_taken[job.chosen[choice]] += 1
    busy = 0
    next_slot = 0
    for expert in range(job.experts):
        job.first_slots[expert] = next_slot
        if job.slots_taken[expert] > 0:
            job.busy[busy] = expert
            busy += 1
        next_slot += (job.slots_taken[expert] + TILE_HEIGHT - 1) // TILE_HEIGHT * TILE_HEIGHT
    for choice in range(choices):
        job.slots[choice] += job.first_slots[job.chosen[choice]]
    job.chunks[0] = busy * job.chunks_each[0]
    job.chunks[1] = busy * job.chunks_each[1]


def dispatch(job: DispatchJob, choice: int, thread: int) -> None:
    source = job.source.data + choice // job.routing.active * job.source.stride
    encode_row(source, job.target.data + job.routing.slots[choice] * job.target.stride, job.width)


def multiply_experts(job: ExpertProductJob, chunk: int, thread: int) -> None:
    routing = job.routing
    panels = job.product.weights.panels // job.routing.experts
    turn, own_chunk = divmod(chunk, (panels + 1) // 2)
    expert = routing.busy[turn]
    part = ProductSlice(expert * panels, panels, routing.first_slots[expert], routing.slots_taken[expert])
    multiply_slice(job.product, part, own_chunk)


def combine(job: CombineJob, row: int, thread: int) -> None:
    """Add up the experts' outputs, best first."""
    routing = job.routing
    target = job.target.data + row * job.target.stride
    if not job.accumulate:
        for column in range(0, job.width, LANES):
            store(target, column, splat(0.0))
    for choice in range(row * routing.active, (row + 1) * routing.active):
        source = job.source.data + routing.slots[choice] * job.source.stride
        for column in range(0, job.width, LANES):
            store(target, column, fma(load(source, column), routing.weights[choice], load(target, column)))
