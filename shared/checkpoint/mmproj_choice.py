"""Which mmproj file goes with a GGUF model."""

from pathlib import Path

from shardctl.shared.checkpoint.folder import gguf_files_in, has_same_content, pin_file
from shardctl.shared.checkpoint.gguf.file_names import is_named_by_quant, mmproj_files_for
from shardctl.shared.checkpoint.gguf.mmproj.translation import OtherModelError
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.pair import paired, without_mmproj
from shardctl.shared.checkpoint.sources import gguf_file_of, load_manifest, open_repository, pin
from shardctl.shared.errors import InvalidRequestError, ModelError
from shardctl.shared.models.references import local_reference
from shardctl.shared.models.spec import Source


def manifest_with_mmproj(source: Source, choice: str) -> Manifest | None:
    """`choice` is as in `ServeOptions.mmproj`. A source that has an mmproj file keeps it, unless that has changed.

    None if there is no such file for this model. Raises, with the cause, if there is one that cannot be used.
    """
    if choice == "off":
        return None
    if source.mmproj and _is_unchanged(source.mmproj):
        return load_manifest(source)
    model = without_mmproj(source)
    return _with_file_beside(model) if choice == "auto" else _with_named_file(model, choice)


def _is_unchanged(mmproj: Source) -> bool:
    file = Path(mmproj.location)
    return not mmproj.is_folder or (file.is_file() and has_same_content(pin_file(file), mmproj))


def _with_named_file(model: Source, name: str) -> Manifest:
    """`name` is a file here or on the Hub. A bare one that is not here means the file beside the model."""
    if not gguf_file_of(model):
        raise InvalidRequestError(f"--mmproj is for GGUF models, and {model.location} is none. Leave it out.")
    beside = None
    if not local_reference(name) and "/" not in name:
        beside = next((file for file in _files_beside(model) if Path(file).name == name), None)
    mmproj = _pin_beside(model, beside) if beside else pin(name)
    if not gguf_file_of(mmproj):
        raise InvalidRequestError(f"--mmproj takes one file, as PATH or REPO:FILE.gguf, and {name} is none.")
    return load_manifest(paired(model, mmproj))


def _with_file_beside(model: Source) -> Manifest | None:
    if not gguf_file_of(model):
        return None
    errors = []
    for file in mmproj_files_for(_own_file(model), _files_beside(model)):
        try:
            return load_manifest(paired(model, _pin_beside(model, file)))
        except OtherModelError:
            continue
        except ModelError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return None


def _top_folder(model: Source) -> Path:
    """Publishers put a large quantisation in a folder of its own, and the mmproj files above it."""
    folder = Path(model.location).parent
    return folder.parent if is_named_by_quant(folder.name) else folder


def _own_file(model: Source) -> str:
    return Path(model.location).relative_to(_top_folder(model)).as_posix() if model.is_folder else gguf_file_of(model)


def _files_beside(model: Source) -> list[str]:
    """On the Hub, all of its repository."""
    if not model.is_folder:
        return list(open_repository(model).files)
    folders = Path(), Path(_own_file(model)).parent
    return [file for file in gguf_files_in(_top_folder(model)) if Path(file).parent in folders]


def _pin_beside(model: Source, file: str) -> Source:
    if model.is_folder:
        return pin_file(_top_folder(model) / file)
    repository, _, _ = model.location.partition(":")
    return Source(f"{repository}:{file}", model.version)
