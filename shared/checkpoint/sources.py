"""From the name that a user gives to a pinned checkpoint, and from that to its files."""

from pathlib import Path

from shardctl.shared.checkpoint.container import Container
from shardctl.shared.checkpoint.fallback import OriginChain
from shardctl.shared.checkpoint.folder import FolderRepository, pin_folder
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.repository import Repository
from shardctl.shared.checkpoint.safetensors import SafetensorsContainer
from shardctl.shared.checkpoint.tensor_cache import TensorCache
from shardctl.shared.errors import InvalidRequestError, ModelNotFoundError
from shardctl.shared.models.spec import Source


def pin(name: str, revision: str | None = None) -> Source:
    """Find the checkpoint that a user means, and fix its version."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision:
            raise InvalidRequestError(f"{name} is a folder, so it has no revisions. Leave out --revision.")
        return pin_folder(folder)
    if folder.exists():
        raise ModelNotFoundError(f"{name} is a file. Name the folder that holds config.json and the weights.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ModelNotFoundError(f"The model folder {name} does not exist.")
    from shardctl.shared.checkpoint.hub import pin_commit  # slow to import, and a folder does not need it

    return pin_commit(name, revision)


def open_repository(source: Source) -> Repository:
    if source.is_folder:
        return FolderRepository(source)
    from shardctl.shared.checkpoint.hub import HubRepository

    return HubRepository(source)


def open_container(source: Source) -> Container:
    """Reads nothing yet."""
    return SafetensorsContainer(open_repository(source))


def load_manifest(source: Source) -> Manifest:
    """From the tensor cache, or else from the checkpoint itself."""
    return TensorCache(source).manifest(OriginChain([open_container(source)]))
