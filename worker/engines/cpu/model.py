"""The forward pass, as the list of phases that makes one step."""

from collections.abc import Mapping
from typing import assert_never

from shardctl.shared.models.blocks import (
    Attention,
    Experts,
    ExpertsBesideMlp,
    FeedForward,
    GatedDelta,
    LatentAttention,
    Mixer,
    Mlp,
)
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.spec import ShardSpec
from shardctl.worker.engines.cpu.blocks.attention import attention
from shardctl.worker.engines.cpu.blocks.feed_forward import experts, experts_beside_mlp, mlp
from shardctl.worker.engines.cpu.blocks.gated_delta import gated_delta
from shardctl.worker.engines.cpu.blocks.latent_attention import latent_attention
from shardctl.worker.engines.cpu.blocks.layer_embedding import layer_embedding
from shardctl.worker.engines.cpu.formats import PanelMatrix, Rows, float_rows, whole_vectors
from shardctl.worker.engines.cpu.jobs import Pointer
from shardctl.worker.engines.cpu.kernels.activations import SoftcapJob, softcap
from shardctl.worker.engines.cpu.kernels.norms import add_normalised, normalise
from shardctl.worker.engines.cpu.kernels.packing import EmbedJob, embed
from shardctl.worker.engines.cpu.kernels.rowwise import (
    ResidualJob,
    ScaleJob,
    ScatterJob,
    add_scaled,
    scale_rows,
    scatter_rows,
)
from shardctl.worker.engines.cpu.kv_cache import PagedCache
from shardctl.worker.engines.cpu.ranks import AllReduce
from shardctl.worker.engines.cpu.thread_pool import Phase
from shardctl.worker.engines.cpu.weights import MappedWeights
from shardctl.worker.engines.cpu.workspace import Phases, Workspace, product
from shardctl.worker.weights.layout import head_group


class CpuModel:
    """A shard's forward pass. The phases of each kind of block are in `blocks/`.

    `phases` runs once, when the shard is loaded. A step then only fills `batch` and runs them in compiled code.
    """

    def __init__(self, spec: ShardSpec, threads: int) -> None:
        self.spec = spec
        self._architecture = spec.model.architecture
        self._space = Workspace(spec, threads)
        self.cache = PagedCache(spec)
        self.batch = self._space.batch
        self.hidden = self._space.hidden
        # The logits or, of a model that pools, rows after the final norm.
        width = whole_vectors(len(spec.vocabulary)) if spec.has_head else self._architecture.hidden
        self.outputs = float_rows(spec.limits.sampled_rows if spec.is_last else 0, width)

    def phases(self, weights: Mapping[str, MappedWeights]) -> Phases:
        if self.spec.is_first:
            yield from self._embed(weights["embedding"].matrix("table"), self.hidden)
        if self._architecture.has_layer_embeddings:
            yield from self._embed(weights["embedding"].matrix("table"), self._embedded())
        for index, layer in self.spec.layers.items():
            yield from self._layer(index, layer, weights[f"layer-{index}"])
        if self.spec.has_head:
            head = weights[head_group(self._architecture)].matrix("table")
            yield from self._head(weights["norm"].vector("gain"), head)
        elif self.spec.is_last:
            yield self._final_norm(weights["norm"].vector("gain"), self.outputs)

    def _embed(self, table: PanelMatrix, target: Rows) -> Phases:
        scale = float(self._architecture.embedding_scale)
        yield Phase(embed, EmbedJob(table, self.batch.tokens, target, scale), self.batch.rows)
        if self.spec.ranks > 1:
            yield AllReduce(target, target, accumulate=False)
        if self.spec.model.tower:
            tiles = self.batch.tile_table()
            yield Phase(scatter_rows, ScatterJob(tiles.embeddings, tiles.rows, target, self._space.width), tiles.total)

    def _embedded(self) -> Rows:
        return self._space.floats("embedded", self._space.width)

    def _final_norm(self, gain: Pointer, target: Rows) -> Phase:
        norm = self._space.norm(gain, self.hidden, target)._replace(source_rows=self.batch.logit_rows)
        return Phase(normalise, norm, self.batch.logit_count)

    def _head(self, gain: Pointer, head: PanelMatrix) -> Phases:
        batch = self.batch
        inputs = self._space.inputs(head)
        yield self._final_norm(gain, inputs)
        yield product(head, inputs, self.outputs, batch.logit_count)
        if cap := self._architecture.logit_softcap:
            yield Phase(softcap, SoftcapJob(self.outputs, float(cap)), batch.logit_count)

    def _layer(self, index: int, layer: Layer, weights: MappedWeights) -> Phases:
        """Each block adds its output to the hidden state, unless that has to be normalised or scaled first."""
        space = self._space
        is_direct = not layer.output_norms and layer.residual_scale == 1
        outputs = self.hidden if is_direct else space.floats("outputs", space.width)
        for half, block in (("mixer", layer.mixer), ("feed_forward", layer.feed_forward)):
            yield from self._block(block, index, weights, weights.vector(f"{half}_norm"), outputs)
            if not is_direct:
                output_gain = weights.vector(f"{half}_output_norm") if layer.output_norms else None
                yield from self._add_residual(outputs, output_gain, layer.residual_scale)
        if layer.embedding:
            yield from layer_embedding(space, layer.embedding, weights, self._embedded())
        if layer.output_scale:
            yield Phase(scale_rows, ScaleJob(self.hidden, space.width, weights.vector("output_scale")), self.batch.rows)

    def _block(
        self, block: Mixer | FeedForward, layer: int, weights: MappedWeights, gain: Pointer, outputs: Rows
    ) -> Phases:
        space = self._space
        match block:
            case Attention():
                return attention(space, block, weights, gain, self.cache.memory[layer], outputs)
            case LatentAttention():
                return latent_attention(space, block, weights, gain, self.cache.memory[layer], outputs)
            case GatedDelta():
                return gated_delta(space, block, weights, gain, self.cache.memory[layer], outputs)
            case Mlp():
                return mlp(space, block, weights, gain, outputs)
            case Experts():
                return experts(space, block, weights, gain, outputs)
            case ExpertsBesideMlp():
                return experts_beside_mlp(space, block, weights, gain, outputs)
            case _:
                assert_never(block)

    def _add_residual(self, outputs: Rows, gain: Pointer | None, scale: float) -> Phases:
        space = self._space
        if gain and scale == 1:
            yield Phase(add_normalised, space.norm(gain, outputs, self.hidden), self.batch.rows)
            return
        if gain:
            yield Phase(normalise, space.norm(gain, outputs, outputs), self.batch.rows)
        yield Phase(add_scaled, ResidualJob(outputs, self.hidden, space.width, float(scale)), self.batch.rows)
