"""A mixture of experts. Each choice of each token gets a slot among those of the same expert, which then form tiles."""

import math
from typing import NamedTuple

from shardctl.worker.engines.cpu.compiler import inline
from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.kernels.rowwise import encode_row, softmax
from shardctl.worker.engines.cpu.simd.elementary import sigmoid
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
    is_sigmoid: bool  # whether the router's outputs become scores each by itself, and not by a softmax
    groups: int
    active_groups: int
    choice_bias: Pointer  # for each expert
    scales: Pointer  # for each expert, what its weight is multiplied by
    scores: Rows  # the router's output
    scratch: Rows  # for each thread, room for two numbers for each expert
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


class ExpertBiasJob(NamedTuple):
    """The arguments of `add_expert_bias`, whose chunks are choices."""

    routing: ExpertRouting
    target: Rows  # by slot
    width: int
    biases: Pointer  # those of all experts, one after another


@inline
def _best(values: Pointer, start: int, end: int) -> int:
    """Among equals, the lowest."""
    best = start
    for index in range(start + 1, end):
        best = index if values[index] > values[best] else best
    return best


@inline
def _drop_worst_groups(job: ExpertRouting, ranking: Pointer, ratings: Pointer) -> None:
    size = job.experts // job.groups
    for group in range(job.groups):
        first = _best(ranking, group * size, (group + 1) * size)
        highest = ranking[first]
        ranking[first] = -math.inf
        second = ranking[_best(ranking, group * size, (group + 1) * size)]
        ranking[first] = highest
        ratings[group] = highest + second if size > 1 else highest
    for _ in range(job.active_groups):
        ratings[_best(ratings, 0, job.groups)] = -math.inf
    for group in range(job.groups):
        if ratings[group] > -math.inf:
            for expert in range(group * size, (group + 1) * size):
                ranking[expert] = -math.inf


def route(job: ExpertRouting, row: int, thread: int) -> None:
    """Choose a row's experts and their weights. Among equal scores, the lower expert goes first."""
    scores = job.scores.data + row * job.scores.stride
    padded = (job.experts + LANES - 1) // LANES * LANES
    ranking = job.scratch.data + thread * job.scratch.stride
    if job.is_sigmoid:
        for at in range(0, padded, LANES):
            store(scores, at, sigmoid(load(scores, at)))
        scores[padded] = 1.0
    else:
        softmax(scores, 0, 0, job.experts, padded, 1.0)
    for at in range(0, padded, LANES):
        store(ranking, at, load(scores, at) + load(job.choice_bias, at))
    if job.active_groups < job.groups:
        _drop_worst_groups(job, ranking, ranking + padded)

    choices = range(row * job.active, (row + 1) * job.active)
    kept = 0.0
    for choice in choices:
        best = _best(ranking, 0, job.experts)
        job.chosen[choice] = best
        job.weights[choice] = scores[best]
        kept += scores[best]
        ranking[best] = -math.inf
    for choice in choices:
        job.weights[choice] /= kept if job.is_normalised else scores[padded]
        job.weights[choice] *= job.scales[job.chosen[choice]]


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


def add_expert_bias(job: ExpertBiasJob, choice: int, thread: int) -> None:
    target = job.target.data + job.routing.slots[choice] * job.target.stride
    bias = job.biases + job.routing.chosen[choice] * job.width
    for column in range(0, job.width, LANES):
        store(target, column, load(target, column) + load(bias, column))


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
