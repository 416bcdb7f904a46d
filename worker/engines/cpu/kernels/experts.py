"""A mixture of experts. Each choice of each token gets a slot among those of the same expert, which then form tiles."""

from typing import NamedTuple

from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.kernels.products import Band, ProductJob, multiply_band
from shardctl.worker.engines.cpu.kernels.rowwise import encode_row, softmax
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.memory import load, store
from shardctl.worker.engines.cpu.simd.target import TILE_HEIGHT
from shardctl.worker.engines.cpu.simd.vectors import fma, splat


class Routing(NamedTuple):
    rows: Pointer
    experts: int
    active: int
    is_normalised: bool
    scores: Rows
    # For each choice of each row:
    chosen: Pointer
    weights: Pointer
    slots: Pointer
    # For each expert:
    first_slots: Pointer
    slots_taken: Pointer
    busy: Pointer  # those that have any rows
    # The chunks of the two products: for one expert, and for this step.
    chunks_each: Pointer
    chunks: Pointer


class DispatchJob(NamedTuple):
    routing: Routing
    source: Rows
    target: Rows
    width: int


class CombineJob(NamedTuple):
    routing: Routing
    source: Rows
    target: Rows
    width: int
    accumulate: bool


class ExpertProductJob(NamedTuple):
    routing: Routing
    product: ProductJob


def route(job: Routing, row: int, thread: int) -> None:
    """Among equal scores, the lower expert goes first."""
    scores, padded = job.scores.data + row * job.scores.stride, (job.experts + LANES - 1) // LANES * LANES
    softmax(scores, 0, 0, job.experts, padded, 1.0)
    choices, kept = range(row * job.active, (row + 1) * job.active), 0.0
    for choice in choices:
        best = 0
        for expert in range(1, job.experts):
            best = expert if scores[expert] > scores[best] else best
        job.chosen[choice], job.weights[choice] = best, scores[best]
        kept += scores[best]
        scores[best] = -1.0
    for choice in choices:
        job.weights[choice] /= kept if job.is_normalised else scores[padded]


def assign_slots(job: Routing, chunk: int, thread: int) -> None:
    """Each expert starts a new tile, since a product writes whole tiles."""
    choices = job.rows[0] * job.active
    for expert in range(job.experts):
        job.slots_taken[expert] = 0
    for choice in range(choices):
        job.slots[choice] = job.slots_taken[job.chosen[choice]]
        job.slots_taken[job.chosen[choice]] += 1
    busy = free = 0
    for expert in range(job.experts):
        job.first_slots[expert], job.busy[busy] = free, expert
        busy += job.slots_taken[expert] > 0
        free += (job.slots_taken[expert] + TILE_HEIGHT - 1) // TILE_HEIGHT * TILE_HEIGHT
    for choice in range(choices):
        job.slots[choice] += job.first_slots[job.chosen[choice]]
    job.chunks[0], job.chunks[1] = busy * job.chunks_each[0], busy * job.chunks_each[1]


def dispatch(job: DispatchJob, choice: int, thread: int) -> None:
    source = job.source.data + choice // job.routing.active * job.source.stride
    encode_row(source, job.target.data + job.routing.slots[choice] * job.target.stride, job.width)


def multiply_experts(job: ExpertProductJob, chunk: int, thread: int) -> None:
    routing, panels = job.routing, job.product.weights.panels // job.routing.experts
    turn, own_chunk = divmod(chunk, (panels + 1) // 2)
    expert = routing.busy[turn]
    band = Band(expert * panels, panels, routing.first_slots[expert], routing.slots_taken[expert])
    multiply_band(job.product, band, own_chunk)


def combine(job: CombineJob, row: int, thread: int) -> None:
    """Add up the experts' outputs, best first."""
    routing, target = job.routing, job.target.data + row * job.target.stride
    for column in range(0, 0 if job.accumulate else job.width, LANES):
        store(target, column, splat(0.0))
    for choice in range(row * routing.active, (row + 1) * routing.active):
        source = job.source.data + routing.slots[choice] * job.source.stride
        for column in range(0, job.width, LANES):
            store(target, column, fma(load(source, column), routing.weights[choice], load(target, column)))
