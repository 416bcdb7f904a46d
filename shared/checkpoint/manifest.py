"""All that there is to know of a checkpoint before fetching its weights."""

from typing import Any

from msgspec import Struct

from shardctl.shared.checkpoint.encodings import check_quantisation, encodings
from shardctl.shared.checkpoint.encodings.base import Encoding
from shardctl.shared.checkpoint.tensors import TensorInfo
from shardctl.shared.errors import ModelError
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.config import Config
from shardctl.shared.models.families import read_architecture
from shardctl.shared.models.spec import Source


class Manifest(Struct, frozen=True):
    """A checkpoint's table of contents, the same for every container. It is stored, so its fields keep their names."""

    source: Source
    config: dict[str, Any]  # as in a config.json
    tensors: dict[str, TensorInfo]  # of the language model, named as transformers names them in a model of text alone

    def architecture(self) -> Architecture:
        """Raises, with the cause, if the config describes nothing that can run."""
        architecture = read_architecture(self.config)
        check_quantisation(self._quantisation())
        return architecture

    def find(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise ModelError(f"{self.source.location} has no tensor {name}, which its config.json calls for.")
        return self.tensors[name]

    def encoding_of(self, name: str, shape: tuple[int, ...]) -> Encoding:
        """Of a tensor whose weights, by the config, have that shape."""
        info = self.find(name)
        where = f"{name} in {self.source.location}"
        if info.dtype not in encodings():
            raise ModelError(f"{where} is stored as {info.dtype}, which is not supported.")
        encoding = encodings()[info.dtype].of_tensor(name, shape, self.find)
        if encoding is None:
            raise ModelError(
                f"{where} has the shape {info.shape} in {info.dtype}, but its config.json calls for {shape}."
            )
        return encoding

    def matrix_encodings(self) -> list[Encoding]:
        """Those that its matrices are stored in. The tensors tell, since a config's `dtype` can be wrong."""
        stored_types = sorted({tensor.dtype for tensor in self.tensors.values() if len(tensor.shape) == 2})
        known = [stored_type for stored_type in stored_types if stored_type in encodings()]
        if not known:
            stored = " and ".join(stored_types) or "nothing"
            raise ModelError(f"The weights of {self.source.location} are stored as {stored}, which is not supported.")
        return [encodings()[stored_type].announced(stored_type, self._quantisation()) for stored_type in known]

    def _quantisation(self) -> dict[str, Any]:
        """MLX writes `quantization`, and a copy under the name that transformers uses."""
        config = Config(self.config)
        config = Config(config.values | config.section("text_config"))
        return config.section("quantization") or config.section("quantization_config")
