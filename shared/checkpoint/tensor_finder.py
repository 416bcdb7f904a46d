"""Where in a checkpoint the tensors lie that blocks ask for by role."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.families import families
from shardctl.shared.models.tensors import TensorSpec, WeightSpec

# What may follow a module's name, for each `TensorSpec.suffix`. A bare parameter has nothing, or an underscore.
_SUFFIXES = {".weight": (".weight", "", "_blocks"), ".bias": (".bias", "_bias")}


@dataclass(frozen=True)
class TensorSlice:
    """Some rows and columns of a tensor in a checkpoint. Either range may have a step."""

    tensor: str
    shape: tuple[int, ...]  # of the whole tensor, in weights, however it is packed
    rows: range  # counted through every axis but the last; of a vector, its values
    columns: range | None = None  # None stands for all
    transposed: bool = False  # it gives the transpose of those rows and columns

    @classmethod
    def whole(cls, tensor: str, shape: tuple[int, ...]) -> Self:
        return cls(tensor, shape, range(math.prod(shape[:-1] or shape)))

    @property
    def stored_columns(self) -> range:
        """A vector has rows of one value."""
        return self.columns or range(self.shape[-1] if len(self.shape) > 1 else 1)

    @property
    def size(self) -> tuple[int, int]:
        """The number of rows and of columns that it gives."""
        rows, columns = len(self.rows), len(self.stored_columns)
        return (columns, rows) if self.transposed else (rows, columns)


class TensorFinder:
    """Turns the roles of one layer's tensors, or of the model's own, into slices of the checkpoint's."""

    def __init__(
        self, manifest: Manifest, architecture: Architecture, weights: Iterable[WeightSpec], layer: int | None
    ) -> None:
        """`weights` are all that the layer has, since several may share a tensor."""
        self._tensors = manifest.tensors
        self._family = families()[architecture.family]
        self._layer = layer or 0
        self._layer_count = architecture.layer_count
        self._prefix = self._family.layer_prefix.format(layer=layer)
        self._names: dict[tuple[str, str], tuple[str, str]] = {}  # by role and suffix: its module and its tensor
        self._sharers: dict[str, dict[str, int]] = {}  # by tensor: its roles in order, with the rows of each
        for weight in weights:
            for wanted in weight.tensors:
                if (wanted.role, wanted.suffix) not in self._names:
                    _, name = self._names[wanted.role, wanted.suffix] = self._find(wanted)
                    self._sharers.setdefault(name, {})[wanted.role] = wanted.shape[0]

    def locate(self, wanted: TensorSpec) -> TensorSlice:
        module, name = self._names[wanted.role, wanted.suffix]
        height = sum(self._sharers[name].values())
        rows = self._own_rows(wanted, module, name)
        # A tensor may hold the matrices of all experts, or of all layers, one after another.
        copies, copy = 1, 0
        if wanted.experts and "{expert}" not in name:
            copies, copy = wanted.experts, wanted.expert
        elif wanted.layer_axis == 0:
            copies, copy = self._layer_count, self._layer
        stored_name = name.format(expert=wanted.expert)
        if len(wanted.shape) == 1:
            return TensorSlice(stored_name, (copies * height,), _shifted(rows, copy * height))

        width = wanted.shape[1]
        columns = wanted.columns or range(width)
        if wanted.layer_axis == 1:
            columns = _shifted(columns, self._layer * width)
            width *= self._layer_count
        is_stored_transposed = name.removeprefix(self._prefix) in self._family.transposed_tensors
        if is_stored_transposed:
            height, width = width, height
            rows, columns = columns, rows
        has_three_axes = stored_name in self._tensors and len(self._tensors[stored_name].shape) > 2
        return TensorSlice(
            tensor=stored_name,
            shape=(copies, height, width) if has_three_axes else (copies * height, width),
            rows=_shifted(rows, copy * height),
            columns=columns,
            transposed=wanted.transposed != is_stored_transposed,
        )

    def _own_rows(self, wanted: TensorSpec, module: str, name: str) -> range:
        """Among those of the roles that share its tensor."""
        roles, heights = list(self._sharers[name]), list(self._sharers[name].values())
        place = roles.index(wanted.role)
        if module.removeprefix(self._prefix) in self._family.interleaved_modules:
            rows = range(place, sum(heights), len(roles))
        else:
            rows = range(sum(heights[:place]), sum(heights[: place + 1]))
        return rows[wanted.rows.start : wanted.rows.stop] if wanted.rows else rows

    def _find(self, wanted: TensorSpec) -> tuple[str, str]:
        """The first of its role's names that the checkpoint has. Without any, the usual one, which is then missed."""
        family = self._family
        modules = family.model_tensors.get(wanted.role) or [
            self._prefix + module for module in family.layer_tensors[wanted.role]
        ]
        candidates = [(module, module + suffix) for module in modules for suffix in _SUFFIXES[wanted.suffix]]
        # A checkpoint that was saved without a head, as most that embed are, lacks a prefix such as `model.`.
        candidates += [(module, name.removeprefix(family.base_prefix)) for module, name in candidates]
        return next((each for each in candidates if each[1].format(expert=0) in self._tensors), candidates[0])


def _shifted(indices: range, offset: int) -> range:
    return range(indices.start + offset, indices.stop + offset, indices.step)
