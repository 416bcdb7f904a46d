"""Checkpoints that were saved without a head, as most that embed are."""

from shardctl.shared.checkpoint.tensor_finder import TensorFinder
from shardctl.shared.models.tensors import TensorSpec


class AnyPrefixFinder(TensorFinder):
    """A finder that also takes a tensor's name without its family's `base_prefix`, such as `model.` or `bert.`."""

    def _find(self, wanted: TensorSpec) -> tuple[str, str]:
        module, name = super()._find(wanted)
        bare = name.removeprefix(self._family.base_prefix)
        return module, bare if name not in self._tensors and bare in self._tensors else name
