"""From the name that a user gives to a pinned checkpoint, and from that to its files."""

from pathlib import Path

from msgspec.structs import replace

from shardctl.shared.checkpoint.container import Container
from shardctl.shared.checkpoint.fallback import OriginChain
from shardctl.shared.checkpoint.folder import FolderRepository, gguf_files_in, is_one_file, pin_file, pin_folder
from shardctl.shared.checkpoint.gguf.container import GgufContainer
from shardctl.shared.checkpoint.gguf.file_names import choose_model, holds_only_gguf, is_gguf
from shardctl.shared.checkpoint.gguf.mmproj.container import PairContainer
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.pair import PairRepository, without_mmproj
from shardctl.shared.checkpoint.peft.config import CONFIG_FILE
from shardctl.shared.checkpoint.peft.container import WEIGHTS_FILE, AdapterContainer
from shardctl.shared.checkpoint.repository import Repository
from shardctl.shared.checkpoint.safetensors import SafetensorsContainer
from shardctl.shared.checkpoint.tensor_cache import TensorCache
from shardctl.shared.errors import InvalidRequestError, ModelError, ModelNotFoundError
from shardctl.shared.models.references import HubReference, local_reference, parse_reference
from shardctl.shared.models.spec import Source


def pin(name: str, revision: str | None = None) -> Source:
    """Find the checkpoint that a user means, and fix its version."""
    if local := local_reference(name):
        if revision:
            kind = "folder" if local.path.is_dir() else "file"
            raise InvalidRequestError(f"{name} is a {kind}, so it has no revisions. Leave out --revision.")
        return _pin_local(local.path, local.gguf)
    reference = parse_reference(name)
    if reference and (reference.gguf or not _looks_like_a_file(name)):
        return _pin_on_hub(reference, revision)
    if "://" in name:
        raise ModelNotFoundError(f"{name} is not the URL of a model on huggingface.co. Download it, and name the file.")
    if is_gguf(name):
        raise ModelNotFoundError(f"The model file {name} does not exist.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ModelNotFoundError(f"The model folder {name} does not exist.")
    return _pin_on_hub(HubReference(name), revision)


def pin_adapter(name: str) -> Source:
    """Like `pin`, for a LoRA adapter. Either of its files stands for their folder."""
    if local := local_reference(name):
        if not (local.path.is_dir() or local.path.name in (CONFIG_FILE, WEIGHTS_FILE)):
            raise ModelNotFoundError(f"{name} is a file. --adapter takes the folder that holds {CONFIG_FILE}.")
        return replace(pin_folder(local.path if local.path.is_dir() else local.path.parent), is_adapter=True)
    reference = parse_reference(name)
    if reference is None or reference.gguf:
        raise ModelNotFoundError(f"The adapter {name} is neither a folder nor the id of a repository on the Hub.")
    from shardctl.shared.checkpoint.hub import pin_commit

    return replace(pin_commit(reference.repository, reference.revision), is_adapter=True)


def _looks_like_a_file(name: str) -> bool:
    """As `models/typo.gguf` does, if there is such a folder. Some repositories are named like that too."""
    return is_gguf(name) and Path(name).parent.is_dir()


def _pin_local(path: Path, gguf: str | None) -> Source:
    if not path.is_dir():
        return pin_file(path)
    files = gguf_files_in(path)
    if gguf or (files and not any(path.glob("*.safetensors"))):
        return pin_file(path / choose_model(str(path), files, gguf))
    return pin_folder(path)


def _pin_on_hub(reference: HubReference, revision: str | None) -> Source:
    from shardctl.shared.checkpoint.hub import HubRepository, pin_commit  # slow to import, and a folder needs none

    if revision and reference.revision not in (None, revision):
        raise InvalidRequestError(f"The URL names the revision {reference.revision}. Leave out --revision.")
    whole = pin_commit(reference.repository, revision or reference.revision)
    try:
        files = HubRepository(whole).files
    except ModelError:
        if reference.gguf:
            raise
        return whole  # its container asks again, patiently, and a stored manifest needs no listing
    if reference.gguf or holds_only_gguf(files):
        return Source(f"{whole.location}:{choose_model(whole.location, files, reference.gguf)}", whole.version)
    return whole


def open_repository(source: Source) -> Repository:
    if source.mmproj:
        return PairRepository(source, open_repository(without_mmproj(source)), open_repository(source.mmproj))
    if source.is_folder:
        return FolderRepository(source)
    from shardctl.shared.checkpoint.hub import HubRepository

    return HubRepository(source)


def open_container(source: Source) -> Container:
    """Reads nothing yet."""
    repository = open_repository(source)
    if source.is_adapter:
        return AdapterContainer(repository)
    gguf_file = gguf_file_of(source)
    if isinstance(repository, PairRepository):
        return PairContainer(repository, gguf_file, gguf_file_of(repository.mmproj.source))
    return GgufContainer(repository, gguf_file) if gguf_file else SafetensorsContainer(repository)


def gguf_file_of(source: Source) -> str:
    """Its name in its repository. Empty for safetensors."""
    if source.is_folder:
        return Path(source.location).name if is_one_file(Path(source.location)) else ""
    _, _, file = source.location.partition(":")
    return file


def load_manifest(source: Source) -> Manifest:
    """From the tensor cache, or else from the checkpoint itself."""
    container = open_container(source)
    return TensorCache(source).manifest(container, OriginChain([container]))
