"""The forward pass of a model that is an encoder, as the list of phases that makes one step."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.blocks import EncoderAttention, EncoderMlp
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.steps import PoolRequest
from shardctl.worker.engines.cpu.encoder.layer import LayerSettings, encoder_layer
from shardctl.worker.engines.cpu.encoder.pooling import PoolJob, pool_rows
from shardctl.worker.engines.cpu.encoder.workspace import EncoderWorkspace
from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.jobs import integers
from shardctl.worker.engines.cpu.kernels.packing import EmbedJob, embed
from shardctl.worker.engines.cpu.kernels.rowwise import ResidualJob, add_scaled
from shardctl.worker.engines.cpu.thread_pool import Phase
from shardctl.worker.engines.cpu.weights import MappedWeights


class EncoderModel:
    """A shard's forward pass. `phases` runs once, when the shard is loaded, and `prepare` before each step."""

    def __init__(self, spec: ShardSpec, threads: int) -> None:
        architecture = spec.model.architecture
        assert architecture.encoder_ends and architecture.pooling
        self._spec = spec
        self._ends = architecture.encoder_ends
        self._pooling = architecture.pooling
        self._width = architecture.hidden
        self._epsilon = architecture.norm_eps
        self._tokens = EncoderWorkspace(spec.limits.step_tokens, threads)
        self._texts = EncoderWorkspace(spec.limits.sampled_rows, threads)  # has a row for each vector
        self._hidden = self._tokens.floats("hidden", self._width)
        self._vectors = self._texts.floats("vectors", self._pooling.width)
        # For each token, its rows in the three tables.
        self._ids = integers(self._tokens.max_rows)
        self._positions = integers(self._tokens.max_rows)
        self._types = integers(self._tokens.max_rows)
        # For each vector, the rows that are pooled.
        self._first_rows = integers(self._texts.max_rows)
        self._row_counts = integers(self._texts.max_rows)

    @property
    def hidden(self) -> NDArray[np.float32]:
        """The hidden states of the prepared step."""
        return self._hidden.data.array[: self._tokens.rows[0], : self._width]

    @property
    def vectors(self) -> NDArray[np.float32]:
        """On the last stage, the answers to its pool requests."""
        return self._vectors.data.array[: self._texts.rows[0], : self._pooling.width]

    def prepare(self, lengths: Sequence[int], tokens: NDArray[np.int32], requests: Sequence[PoolRequest]) -> None:
        """Describe the next step, whose texts have those lengths."""
        starts = [0, *accumulate(lengths)]
        self._tokens.prepare(lengths)
        self._texts.prepare([len(requests)])
        for index, request in enumerate(requests):
            length = lengths[request.span]
            self._first_rows[index] = starts[request.span] + (length - 1 if self._pooling.mode == "last" else 0)
            self._row_counts[index] = length if self._pooling.mode == "mean" else 1
        if not self._spec.is_first:
            return
        self._ids.array[: len(tokens)] = tokens
        self._types.array[: len(tokens)] = 0
        for start, length in zip(starts, lengths, strict=False):
            self._positions.array[start : start + length] = self._positions_of(tokens[start : start + length])
        for request in requests:
            if request.query_length:
                document = slice(starts[request.span] + request.query_length, starts[request.span + 1])
                self._types.array[document] = self._ends.document_type

    def phases(self, weights: Mapping[str, MappedWeights]) -> Iterator[Phase]:
        if self._spec.is_first:
            yield from self._embed(weights["embedding"], weights["inputs"])
        for index, layer in self._spec.layers.items():
            yield from encoder_layer(self._tokens, self._settings(layer), weights[f"layer-{index}"], self._hidden)
        if self._spec.is_last and self._pooling.is_reranker:
            yield from self._score(weights["classifier"])
        elif self._spec.is_last:
            yield self._pool(self._vectors)

    def _positions_of(self, text: NDArray[np.int32]) -> NDArray[np.int64]:
        padding_id = self._ends.padding_id
        if padding_id is None:
            return np.arange(len(text))
        is_counted = text != padding_id
        return padding_id + np.where(is_counted, np.cumsum(is_counted), 0)

    def _embed(self, embedding: MappedWeights, inputs: MappedWeights) -> Iterator[Phase]:
        space = self._tokens
        addend = space.floats("addend", self._width)
        yield Phase(embed, EmbedJob(embedding.matrix("table"), self._ids, self._hidden, scale=1.0), space.rows)
        for table, rows in (("token_types", self._types), ("positions", self._positions)):
            yield Phase(embed, EmbedJob(inputs.matrix(table), rows, addend, scale=1.0), space.rows)
            yield Phase(add_scaled, ResidualJob(addend, self._hidden, self._width, scale=1.0), space.rows)
        yield space.layer_norm(inputs, "input_norm", self._epsilon, self._hidden, self._hidden)

    def _settings(self, layer: Layer) -> LayerSettings:
        attention = layer.mixer
        mlp = layer.feed_forward
        assert isinstance(attention, EncoderAttention) and isinstance(mlp, EncoderMlp) and mlp.activation != "silu"
        return LayerSettings(attention.heads, attention.scale, mlp.activation, self._epsilon, is_post_norm=True)

    def _pool(self, target: Rows) -> Phase:
        job = PoolJob(self._hidden, self._first_rows, self._row_counts, target, self._width, self._pooling.normalise)
        return Phase(pool_rows, job, self._texts.rows)

    def _score(self, classifier: MappedWeights) -> Iterator[Phase]:
        space = self._texts
        pooled = space.floats("pooled", self._width)
        features = space.floats("features", self._width)
        yield self._pool(pooled)
        yield from space.linear(classifier, "pooler", pooled, features, "tanh")
        yield from space.linear(classifier, "score", features, self._vectors, self._ends.score_activation or "identity")
