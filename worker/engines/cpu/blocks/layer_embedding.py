"""The phases of a per-layer embedding."""

from shardctl.shared.models.blocks import LayerEmbedding
from shardctl.worker.engines.cpu.formats import Rows, whole_groups
from shardctl.worker.engines.cpu.kernels.norms import add_normalised
from shardctl.worker.engines.cpu.kernels.packing import EmbedJob, embed
from shardctl.worker.engines.cpu.kernels.rowwise import ResidualJob, add_scaled
from shardctl.worker.engines.cpu.thread_pool import Phase
from shardctl.worker.engines.cpu.weights import MappedWeights
from shardctl.worker.engines.cpu.workspace import Phases, Workspace


def layer_embedding(space: Workspace, block: LayerEmbedding, weights: MappedWeights, embedded: Rows) -> Phases:
    """Adds to the hidden state. `embedded` has the tokens' rows of the model's own embedding."""
    rows = space.batch.rows
    width = whole_groups(block.width)
    gates = space.floats("token gates", 2 * width)
    inputs = gates.from_column(width)
    looked_up = space.floats("token rows", width)
    outputs = space.floats("outputs", space.width)

    yield from space.encode(embedded, weights, "token_projection")
    yield from space.project(weights, "token_projection", inputs)
    # Dividing by the root of the hidden size first would change only the part that epsilon plays.
    yield space.normalise_heads(inputs, 1, block.width, weights.vector("token_norm"), space.epsilon * space.width)
    yield Phase(embed, EmbedJob(weights.matrix("token_table"), space.batch.tokens, looked_up, 1.0), rows)
    yield Phase(add_scaled, ResidualJob(looked_up, inputs, block.width, block.table_scale), rows)

    yield from space.project_in(weights, None, {"token_gate": gates})
    yield from space.activate(block.activation, gates, weights, "token_output")
    yield from space.project(weights, "token_output", outputs)
    yield Phase(add_normalised, space.norm(weights.vector("token_output_norm"), outputs, space.hidden), rows)
