"""From the header of an mmproj file to the tower in a manifest, in transformers' terms."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from shardctl.shared.checkpoint.gguf.header import Header
from shardctl.shared.checkpoint.gguf.mmproj.projector import Projector
from shardctl.shared.checkpoint.gguf.mmproj.projectors import PROJECTORS
from shardctl.shared.checkpoint.gguf.translation import header_errors
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.pair import MMPROJ_PREFIX
from shardctl.shared.errors import ModelError
from shardctl.shared.models.spec import Source


class OtherModelError(ModelError):
    """An mmproj file that was made for another model."""


def add_tower(source: Source, text: Manifest, text_metadata: Mapping[str, Any], header: Header) -> Manifest:
    """Raises, with the cause, unless the file holds a whole tower, and that is one for this model."""
    assert source.mmproj
    where = source.mmproj.location
    kind = _kind_of(where, header.metadata)
    with header_errors(where):
        projector = kind(header, text.config, text_metadata)
        mismatch = projector.mismatch()
    if mismatch:
        raise OtherModelError(f"{where} is the vision tower of another model than {source.location}: {mismatch}.")

    with header_errors(where):
        projector.check()
        tensors = {name: replace(info, file=MMPROJ_PREFIX + info.file) for name, info in projector.tensors().items()}
        alone = Manifest(source.mmproj, projector.config(), tensors)
        tower = alone.tower()
        if tower is None:
            raise ValueError("it lists no tensors of a vision tower")
        encodings = alone.tower_encodings(tower)
        used = {each for name, encoding in encodings.items() for each in encoding.tensor_names(name)}
        if unused := tensors.keys() - used:
            raise ValueError(f"it has the tensor {min(unused):.80}, which its settings do not call for")
    return Manifest(source, alone.config, text.tensors | tensors)


def _kind_of(where: str, metadata: Mapping[str, Any]) -> type[Projector]:
    if metadata.get("general.architecture") != "clip":
        raise ModelError(f"{where} is not a vision projector (mmproj).")
    if not metadata.get("clip.has_vision_encoder"):
        raise ModelError(f"{where} has no vision tower, and sound is not supported.")
    name = str(metadata.get("clip.vision.projector_type") or metadata.get("clip.projector_type"))
    if name not in PROJECTORS:
        supported = ", ".join(sorted(PROJECTORS))
        raise ModelError(f"{where} has the projector {name!r:.80}, which is not supported. Supported: {supported}.")
    return PROJECTORS[name]
