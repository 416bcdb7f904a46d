"""Finds in a checkpoint the weights that a shard's blocks ask for, by the tensor names of its family."""

from collections.abc import Iterator, Mapping

from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.families import families
from shardctl.shared.models.family import TensorNames
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.tensors import TensorSpec, WeightSpec, gain
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.stacked import TensorSlice, Weight

# The weights that are converted and loaded together, by name: those of a layer, or one at either end of the model.
WeightGroup = dict[str, Weight]


def shard_weights(spec: ShardSpec, checkpoint: Checkpoint) -> dict[str, WeightGroup]:
    """Its rank's slice of each group: `layer-N`, `embedding`, `norm`, and `head` unless that is the embedding."""
    architecture = spec.model.architecture
    family = families()[architecture.family]
    groups = {}
    for index in range(spec.start, spec.end):
        finder = _Finder(checkpoint, architecture, family.layer_tensors, family.layer_prefix.format(layer=index))
        wanted = architecture.layers[index].weights(architecture.hidden, spec.own_rank)
        groups[f"layer-{index}"] = {name: finder.weight(weight) for name, weight in wanted.items()}

    finder = _Finder(checkpoint, architecture, family.model_tensors, prefix="")

    def table(role: str) -> WeightGroup:
        tensor = TensorSpec(role, (architecture.vocabulary, architecture.hidden), rows=spec.vocabulary)
        return {"table": finder.weight(WeightSpec((tensor,)))}

    if spec.is_first or (spec.is_last and architecture.tied_head):
        groups["embedding"] = table("embedding")
    if spec.is_last:
        # The head is linear, so scaling its input scales the logits at no cost in a step.
        groups["norm"] = {"gain": finder.weight(gain("final_norm", architecture.hidden), architecture.logit_scale)}
    if spec.is_last and not architecture.tied_head:
        groups["head"] = table("head")
    return groups


def head_group(architecture: Architecture) -> str:
    return "embedding" if architecture.tied_head else "head"


def tensors_of(groups: Mapping[str, WeightGroup]) -> list[str]:
    """The names of all that must be fetched for them."""
    return [tensor for group in groups.values() for weight in group.values() for tensor in weight.tensors]


class _Finder:
    """Turns the roles of one layer's tensors, or of the model's own, into slices of the checkpoint's."""

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture, names: TensorNames, prefix: str) -> None:
        self._checkpoint = checkpoint
        self._gain_offset = architecture.gain_offset
        self._names = names
        self._prefix = prefix

    def weight(self, wanted: WeightSpec, scale: float = 1.0) -> Weight:
        offset = self._gain_offset if wanted.is_gain else 0.0
        slices = list(self._slices(wanted))
        return Weight(self._checkpoint, slices, offset=offset, scale=scale, keep_float32=wanted.keep_float32)

    def _slices(self, wanted: WeightSpec) -> Iterator[TensorSlice]:
        # Of several experts, the first shows where each role lies.
        roles = [tensor for tensor in wanted.tensors if tensor.expert == 0]
        modules = {tensor.role: self._module(tensor) for tensor in roles}
        first_rows: dict[str, int] = {}  # of each role in its module, which it may share with others
        module_rows = dict.fromkeys(modules.values(), 0)
        for tensor in roles:
            first_rows[tensor.role] = module_rows[modules[tensor.role]]
            module_rows[modules[tensor.role]] += tensor.shape[0]

        for tensor in wanted.tensors:
            module = modules[tensor.role]
            shape = (module_rows[module], *tensor.shape[1:])
            first_row = first_rows[tensor.role]
            if tensor.experts and "{expert}" not in module:
                first_row += tensor.expert * shape[0]
                shape = (tensor.experts, *shape)
            own = tensor.rows or range(tensor.shape[0])
            name = module.format(expert=tensor.expert) + tensor.suffix
            yield TensorSlice(name, shape, range(first_row + own.start, first_row + own.stop), tensor.columns)

    def _module(self, tensor: TensorSpec) -> str:
        """The first of its role's names that the checkpoint has. Without any, the usual one, which is then missed."""
        candidates = [self._prefix + name for name in self._names[tensor.role]]
        tensors = self._checkpoint.manifest.tensors
        return next((name for name in candidates if name.format(expert=0) + tensor.suffix in tensors), candidates[0])
