"""One layer of a model."""

from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from shardctl.shared.models.blocks import Block, FeedForward, LayerEmbedding, Mixer
from shardctl.shared.models.tensor_parallel import WHOLE, Rank
from shardctl.shared.models.tensors import WeightSpec, gain, vector


class Layer(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """A mixer and a feed-forward block. Each reads the hidden state through an RMS norm, and adds its output to it.

    In an encoder they are layer norms, and follow the sums.
    """

    mixer: Mixer
    feed_forward: FeedForward
    output_norms: bool = False  # each block's output passes through an RMS norm too
    residual_scale: float = 1.0  # multiplies each block's output before it is added
    embedding: LayerEmbedding | None = None  # comes after the other two
    output_scale: bool = False  # a stored number multiplies the hidden state at the end

    @property
    def blocks(self) -> tuple[Block, ...]:
        if self.embedding:
            return self.mixer, self.feed_forward, self.embedding
        return self.mixer, self.feed_forward

    def weights(self, hidden: int, rank: Rank = WHOLE) -> dict[str, WeightSpec]:
        """Its blocks' weights, and its norms."""
        mixer = self.mixer.weights(hidden, rank)
        feed_forward = self.feed_forward.weights(hidden, rank)
        assert not mixer.keys() & feed_forward.keys(), "the two blocks of a layer need other names for their weights"
        weights = {"mixer_norm": gain("mixer_norm", hidden), **mixer}
        weights |= {"feed_forward_norm": gain("feed_forward_norm", hidden), **feed_forward}
        if self.output_norms:
            weights["mixer_output_norm"] = gain("mixer_output_norm", hidden)
            weights["feed_forward_output_norm"] = gain("feed_forward_output_norm", hidden)
        if self.embedding:
            weights |= self.embedding.weights(hidden, rank)
        if self.output_scale:
            weights["output_scale"] = vector("output_scale", 1)
        return weights

    def sliced(self, rank: Rank) -> Self:
        """The narrower layer that `rank` computes."""
        return replace(self, mixer=self.mixer.sliced(rank), feed_forward=self.feed_forward.sliced(rank))
