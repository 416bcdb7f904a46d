"""All that there is to know of a checkpoint before fetching its weights."""

import math
import re
from typing import Any

from msgspec import Struct

from shardctl.shared.checkpoint.encodings import check_quantisation, find_encoding
from shardctl.shared.checkpoint.encodings.base import Encoding
from shardctl.shared.checkpoint.encodings.floats import FLOAT_DTYPES
from shardctl.shared.checkpoint.tensors import TensorInfo
from shardctl.shared.errors import ModelError
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.config import Config
from shardctl.shared.models.families import family_of, read_architecture
from shardctl.shared.models.spec import Source
from shardctl.shared.models.vision import read_tower, tower_kinds
from shardctl.shared.models.vision.tower import Tower

_TOWER = re.compile(r"(?:vision_model|connector|vision_tower|multi_modal_projector|visual|embed_vision)\.")


def is_in_tower(tensor: str) -> bool:
    """Whether a tensor of that name belongs to the vision tower or its projector."""
    return bool(_TOWER.match(tensor))


class Manifest(Struct, frozen=True, omit_defaults=True):
    """A checkpoint's table of contents, the same for every container. It is stored, so its fields keep their names."""

    source: Source
    config: dict[str, Any]  # as in a config.json, with the sections that `side_files` adds
    # Named as transformers names them: the language model's as in a model of text alone, the tower's without `model.`.
    tensors: dict[str, TensorInfo]
    # Set on those that might have a tower or a pooling, and lack neither. Earlier releases stored them without.
    is_complete: bool = False

    @property
    def language_tensors(self) -> dict[str, TensorInfo]:
        return {name: info for name, info in self.tensors.items() if not is_in_tower(name)}

    @property
    def tower_tensors(self) -> dict[str, TensorInfo]:
        return {name: info for name, info in self.tensors.items() if is_in_tower(name)}

    @property
    def is_named_like_an_embedder(self) -> bool:
        """Those are saved without the prefix that a model with a head has."""
        return not any(name.startswith("model.") for name in self.tensors)

    def architecture(self) -> Architecture:
        """Raises, with the cause, if the config describes nothing that can run."""
        shapes = {name: info.shape for name, info in self.language_tensors.items()}
        implied = family_of(self.config).implied_settings(shapes)
        architecture = read_architecture(self.config | implied)
        check_quantisation(self.quantisation())
        return architecture

    def tower(self) -> Tower | None:
        """Raises, with the cause, for one that cannot run. One without any tensors has what its config announces."""
        if not self.tensors:
            return read_tower(self.config)
        if not self.tower_tensors:
            return None
        tower = read_tower(self.config, {name: info.dtype for name, info in self.tower_tensors.items()})
        if tower is None:
            raise ModelError(f"A vision tower of the kind that {self.config.get('model_type')} has is not supported.")
        self.tower_encodings(tower)
        return tower

    def tower_encodings(self, tower: Tower) -> dict[str, Encoding]:
        """Of each tensor that it uses. Raises if one is missing, or is stored in a way that cannot be read."""
        kind = tower_kinds()[tower.kind]
        weights = [weight for group in kind.weights(tower).values() for weight in group.values()]
        encodings = {}
        for wanted in (tensor for weight in weights for tensor in weight.tensors):
            name = kind.stored_name(wanted, self.tensors)
            encodings[name] = self.encoding_of(name, wanted.shape)
        return encodings

    def find(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise ModelError(f"{self.source.location} has no tensor {name}, which its config.json calls for.")
        return self.tensors[name]

    def encoding_of(self, name: str, shape: tuple[int, ...]) -> Encoding:
        """Of a tensor whose weights, by the config, have that shape. A vector may be stored in any of its size."""
        info = self.find(name)
        if shape == (math.prod(info.shape),):
            shape = info.shape
        where = f"{name} in {self.source.location}"
        kind = find_encoding(info.dtype, self.quantisation())
        if kind is None:
            raise ModelError(f"{where} is stored as {info.dtype}, which is not supported.")
        encoding = kind.announced(info.dtype, self.quantisation()).of_tensor(name, shape, self.find)
        if encoding is None:
            raise ModelError(
                f"{where} has the shape {info.shape} in {info.dtype}, but its config.json calls for {shape}."
            )
        return encoding

    def announced_encodings(self) -> dict[str, Encoding]:
        """Of the language model's tensors, near enough to plan with. Scales have the encoding of their weights."""
        tensors = self.language_tensors
        quantisation = self.quantisation()
        by_type = {
            stored_type: kind.announced(stored_type, quantisation)
            for stored_type in {tensor.dtype for tensor in tensors.values()}
            if (kind := find_encoding(stored_type, quantisation))
        }
        own = {name: by_type[tensor.dtype] for name, tensor in tensors.items() if tensor.dtype in by_type}
        scales = {other: encoding for name, encoding in own.items() for other in encoding.tensor_names(name)[1:]}
        return own | {name: encoding for name, encoding in scales.items() if name in tensors}

    def matrix_encodings(self) -> set[Encoding]:
        """Those that its matrices are stored in. The tensors tell, since a config's `dtype` can be wrong."""
        matrices = {name: tensor for name, tensor in self.language_tensors.items() if _holds_matrices(tensor)}
        found = {encoding for name, encoding in self.announced_encodings().items() if name in matrices}
        if not found:
            stored = " and ".join(sorted({tensor.dtype for tensor in matrices.values()})) or "nothing"
            raise ModelError(f"The weights of {self.source.location} are stored as {stored}, which is not supported.")
        return found

    def quantisation(self) -> dict[str, Any]:
        """MLX writes `quantization`, and a copy under the name that transformers uses."""
        config = Config(self.config)
        config = Config(config.values | config.section("text_config"))
        return config.section("quantization") or config.section("quantization_config")


def _holds_matrices(tensor: TensorInfo) -> bool:
    """Experts have a third axis. So do convolutions, which are floats and held as vectors."""
    return len(tensor.shape) == 2 or (len(tensor.shape) > 2 and tensor.dtype not in FLOAT_DTYPES)
