"""Finds in a checkpoint the weights that a shard's blocks ask for, by the tensor names of its family."""

from collections.abc import Mapping

from shardctl.shared.checkpoint.tensor_finder import TensorFinder
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.tensors import TensorSpec, WeightSpec, gain
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.stacked import Weight

# The weights that are converted and loaded together, by name: those of a layer, or one at either end of the model.
WeightGroup = dict[str, Weight]


def shard_weights(spec: ShardSpec, checkpoint: Checkpoint) -> dict[str, WeightGroup]:
    """Its rank's slice of each group: `layer-N`, `embedding`, `norm`, and `head` unless that is the embedding.

    A model that pools has no head. An encoder has `inputs` and any `classifier` in place of `norm`.
    """
    architecture = spec.model.architecture

    def group(wanted: dict[str, WeightSpec], layer: int | None = None) -> WeightGroup:
        finder = TensorFinder(checkpoint.manifest, architecture, wanted.values(), layer)
        return {
            name: Weight(
                checkpoint,
                [finder.locate(tensor) for tensor in weight.tensors],
                offset=architecture.gain_offset if weight.is_gain else 0.0,
                scale=weight.scale,
                keep_float32=weight.keep_float32,
                copies=len({tensor.expert for tensor in weight.tensors}),
            )
            for name, weight in wanted.items()
        }

    def table(role: str) -> WeightGroup:
        tensor = TensorSpec(role, (architecture.vocabulary, architecture.hidden), rows=spec.vocabulary)
        return group({"table": WeightSpec((tensor,))})

    groups = {}
    for index in range(spec.start, spec.end):
        groups[f"layer-{index}"] = group(architecture.layers[index].weights(architecture.hidden, spec.own_rank), index)
    if spec.embeds or (spec.has_head and architecture.tied_head):
        groups["embedding"] = table("embedding")
    if ends := architecture.encoder_ends:
        if spec.is_first:
            groups["inputs"] = group(ends.input_weights(architecture.hidden))
        if spec.is_last and (classifier := ends.classifier_weights(architecture.hidden)):
            groups["classifier"] = group(classifier)
    elif spec.is_last:
        # The head is linear, so scaling its input scales the logits at no cost in a step.
        scale = architecture.logit_scale if spec.has_head else 1.0
        groups["norm"] = group({"gain": gain("final_norm", architecture.hidden, scale)})
    if spec.has_head and not architecture.tied_head:
        groups["head"] = table("head")
    return groups


def head_group(architecture: Architecture) -> str:
    return "embedding" if architecture.tied_head else "head"


def tensors_of(groups: Mapping[str, WeightGroup]) -> list[str]:
    """The names of all that must be fetched for them."""
    return [tensor for group in groups.values() for weight in group.values() for tensor in weight.tensors]
