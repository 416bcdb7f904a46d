"""One layer of an encoder, as phases."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from shardctl.worker.engines.cpu.encoder.linear import Activation
from shardctl.worker.engines.cpu.encoder.workspace import EncoderWorkspace
from shardctl.worker.engines.cpu.formats import Rows
from shardctl.worker.engines.cpu.thread_pool import Phase
from shardctl.worker.engines.cpu.weights import MappedWeights


class LayerSettings(NamedTuple):
    """What the shapes of a layer's weights do not tell."""

    heads: int
    scale: float  # multiplies the scores before the softmax
    activation: Activation
    epsilon: float
    is_post_norm: bool = False  # each norm follows its block's residual sum, as in BERT, and does not precede the block


def encoder_layer(
    space: EncoderWorkspace,
    settings: LayerSettings,
    weights: MappedWeights,
    hidden: Rows,
    before_attention: Callable[[Rows], Iterable[Phase]] = lambda projected: (),
) -> Iterator[Phase]:
    """Attention and then a plain MLP, each added to `hidden`, which must be one of the workspace's buffers.

    The weights are `mixer_norm`, `qkv`, `output`, `feed_forward_norm`, `up` and `down`, and any of these with `_bias`.
    `before_attention` gives phases that change the queries and keys in place.
    """
    group = weights.group
    attention_width = group["qkv"].rows // 3

    def attention(source: Rows) -> Iterator[Phase]:
        projected = space.floats("projected", 3 * attention_width)
        attended = space.floats("attended", attention_width)
        yield from space.linear(weights, "qkv", source, projected)
        yield from before_attention(projected)
        yield from space.attend(projected, settings.heads, attention_width // settings.heads, settings.scale, attended)
        yield from space.linear(weights, "output", attended, hidden, accumulate=True)

    def mlp(source: Rows) -> Iterator[Phase]:
        activated = space.floats("activated", group["up"].rows)
        yield from space.linear(weights, "up", source, activated, settings.activation)
        yield from space.linear(weights, "down", activated, hidden, accumulate=True)

    for norm, block in (("mixer_norm", attention), ("feed_forward_norm", mlp)):
        if settings.is_post_norm:
            yield from block(hidden)
            yield space.layer_norm(weights, norm, settings.epsilon, hidden, hidden)
        else:
            normalised = space.floats("normalised", group[norm].rows)
            yield space.layer_norm(weights, norm, settings.epsilon, hidden, normalised)
            yield from block(normalised)
