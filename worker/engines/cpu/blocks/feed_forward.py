"""The phases of an MLP, and of experts."""

import numpy as np

from shardctl.shared.models.blocks import Experts, ExpertsBesideMlp, Mlp
from shardctl.shared.models.blocks.experts import SHARED
from shardctl.worker.engines.cpu.formats import PanelMatrix, Rows, whole_vectors
from shardctl.worker.engines.cpu.jobs import Pointer, allocate, integers, scalar
from shardctl.worker.engines.cpu.kernels.activations import (
    ACTIVATION_COEFFICIENTS,
    ActivationJob,
    ClampJob,
    GateJob,
    activate,
    clamp_gates,
    gate_all,
)
from shardctl.worker.engines.cpu.kernels.experts import (
    CombineJob,
    DispatchJob,
    ExpertBiasJob,
    ExpertRouting,
    add_expert_bias,
    assign_slots,
    combine,
    dispatch,
    route,
)
from shardctl.worker.engines.cpu.kernels.norms import add_normalised, normalise
from shardctl.worker.engines.cpu.kernels.products import ProductJob, RowGroups, multiply
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.simd.target import TILE_HEIGHT
from shardctl.worker.engines.cpu.thread_pool import Phase
from shardctl.worker.engines.cpu.weights import MappedWeights
from shardctl.worker.engines.cpu.workspace import Phases, Workspace, constants


def mlp(space: Workspace, block: Mlp, weights: MappedWeights, gain: Pointer, outputs: Rows, prefix: str = "") -> Phases:
    gates = space.floats("gates", 2 * block.width)
    yield from space.project_in(weights, gain, {f"{prefix}gate_up": gates})
    yield from space.activate(block.activation, gates, weights, f"{prefix}down")
    yield from space.project_out(weights, f"{prefix}down", outputs)


def experts(space: Workspace, block: Experts, weights: MappedWeights, gain: Pointer, outputs: Rows) -> Phases:
    routing = _routing(space, block, weights)
    target = space.own_share_of(outputs)
    projections = {"router": routing.scores}
    if block.shared:
        projections["shared_gate_up"] = space.floats("gates", 2 * block.shared.width)
    if block.shared_router:
        projections["shared_router"] = space.floats("shared scores", 1)
    yield from space.project_in(weights, gain, projections)
    # The router is float32, so its inputs are the normalised hidden state as it is.
    yield from _chosen_experts(space, block, weights, routing, space.inputs(weights.matrix("router")), target)

    if shared := block.shared:
        gates = projections["shared_gate_up"]
        if block.shared_router:  # the rest is linear in the values, so they may stand for the output
            job = GateJob(projections["shared_router"], gates.from_column(shared.width), shared.width)
            yield Phase(gate_all, job, space.batch.rows)
        yield from space.activate(shared.activation, gates, weights, "shared_down")
        yield from space.multiply(weights, "shared_down", target, accumulate=True)
    yield from space.add_up_ranks(target, outputs)


def experts_beside_mlp(
    space: Workspace, block: ExpertsBesideMlp, weights: MappedWeights, gain: Pointer, outputs: Rows
) -> Phases:
    rows = space.batch.rows
    dense = space.floats("dense outputs", space.width)
    sparse = space.floats("sparse outputs", space.width)
    routing = _routing(space, block.experts, weights)
    yield from mlp(space, block.mlp, weights, gain, dense, SHARED)
    yield from space.project_in(weights, weights.vector("router_norm"), {"router": routing.scores})
    yield Phase(normalise, space.norm(weights.vector("experts_norm"), space.hidden, sparse), rows)
    target = space.own_share_of(sparse)
    yield from _chosen_experts(space, block.experts, weights, routing, sparse, target)
    yield from space.add_up_ranks(target, sparse)
    store = add_normalised if outputs is space.hidden else normalise
    yield Phase(store, space.norm(weights.vector("shared_output_norm"), dense, outputs), rows)
    yield Phase(add_normalised, space.norm(weights.vector("experts_output_norm"), sparse, outputs), rows)


def _chosen_experts(
    space: Workspace, block: Experts, weights: MappedWeights, routing: ExpertRouting, inputs: Rows, target: Rows
) -> Phases:
    """Between dispatching and combining, the buffers have a row for each choice of each token: its slot."""
    rows = space.batch.rows
    choices = space.batch.rows_times(block.active)
    slots = space.max_rows * block.active + block.count * TILE_HEIGHT
    gates = space.floats("gates", 2 * block.width, slots)
    activated = space.inputs(weights.matrix("down"), slots)
    results = space.floats("expert outputs", space.width, slots)

    def multiply_experts(number: int, matrix: PanelMatrix, outputs: Rows) -> Phase:
        groups = RowGroups(block.count, routing.busy, routing.first_slots, routing.slots_taken, count_stride=1)
        job = ProductJob(matrix, space.inputs(matrix, slots), outputs, groups, accumulate=False)
        return Phase(multiply, job, routing.chunks + number)

    def add_bias(name: str, outputs: Rows) -> Phase:
        return Phase(add_expert_bias, ExpertBiasJob(routing, outputs, outputs.stride, weights.vector(name)), choices)

    yield Phase(route, routing, rows)
    yield Phase(assign_slots, routing, scalar(1))
    for column, matrix in weights.matrices("gate_up").items():  # if there are two, they are of the same size
        yield Phase(dispatch, DispatchJob(routing, inputs, space.inputs(matrix, slots), space.width), choices)
        yield multiply_experts(0, matrix, gates.from_column(column))
    if block.bias:
        yield add_bias("gate_up_bias", gates)
    linear, cubic = ACTIVATION_COEFFICIENTS[block.activation]
    if block.clamped:
        linear, cubic = float(block.clamped.alpha), 0.0
        yield Phase(clamp_gates, ClampJob(gates, block.width, routing.slots, float(block.clamped.limit)), choices)
    yield Phase(activate, ActivationJob(gates, activated, block.width, routing.slots, linear, cubic), choices)
    yield multiply_experts(1, weights.matrix("down"), results)
    if block.bias and space.spec.rank == 0:  # once in the sum of all ranks
        yield add_bias("down_bias", results)
    yield Phase(combine, CombineJob(routing, results, target, space.width, accumulate=target is space.hidden), rows)


def _routing(space: Workspace, block: Experts, weights: MappedWeights) -> ExpertRouting:
    choices = space.max_rows * block.active
    products = [weights.matrices(name)[0] for name in ("gate_up", "down")]
    scales = weights.vector("expert_scales") if block.expert_scales else constants(1, block.count)
    return ExpertRouting(
        rows=space.batch.rows,
        experts=block.count,
        active=block.active,
        is_normalised=block.normalised,
        is_sigmoid=block.scoring == "sigmoid",
        groups=block.groups,
        active_groups=block.active_groups,
        choice_bias=weights.vector("choice_bias") if block.choice_bias else constants(0, block.count),
        scales=Pointer(scales.array * np.float32(block.scale)),
        scores=space.floats("router scores", whole_vectors(block.count) + LANES),
        scratch=space.floats("router scratch", 2 * whole_vectors(block.count), space.threads),
        chosen=integers(choices),
        weights=Pointer(allocate(np.float32, choices)),
        slots=integers(choices),
        first_slots=integers(block.count),
        slots_taken=integers(block.count),
        busy=integers(block.count),
        chunks_each=Pointer(np.array([(matrix.panels // block.count + 1) // 2 for matrix in products])),
        chunks=integers(len(products)),
    )
