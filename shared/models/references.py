"""The ways to name a model: a path, a repository on the Hub, either with `:QUANT` or `:FILE.gguf`, or a URL."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

_HOST = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_REFERENCE = re.compile(
    r"(?P<repository>\w[\w.-]*/[\w.-]+)"
    r"(?::(?P<gguf>.+)|/(?P<view>blob|resolve|tree)/(?P<revision>[^/]+)(?:/(?P<path>.+))?)?"
)


class HubReference(NamedTuple):
    """A repository, and what else its name says."""

    repository: str
    gguf: str | None = None  # which of its GGUF models: a quantisation in capitals, or a file
    revision: str | None = None


class LocalReference(NamedTuple):
    """A file or a folder on this machine."""

    path: Path
    gguf: str | None = None  # which of a folder's GGUF models

    @property
    def absolute_name(self) -> str:
        return f"{absolute(self.path)}:{self.gguf}" if self.gguf else str(absolute(self.path))


def local_reference(name: str) -> LocalReference | None:
    """None if there is no such file or folder."""
    folder, _, gguf = name.rpartition(":")
    with suppress(OSError):  # a name that is too long, or one in a folder that may not be read
        if name and expanded(name).exists():
            return LocalReference(expanded(name))
        if folder and gguf and expanded(folder).is_dir():
            return LocalReference(expanded(folder), gguf)
    return None


def expanded(name: str) -> Path:
    """With the home folder in place of `~`, if there is such a user."""
    with suppress(RuntimeError):
        return Path(name).expanduser()
    return Path(name)


def absolute(path: Path) -> Path:
    """A link to a file is not followed: in the Hugging Face cache it leads to a hash, away from the other parts."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def parse_reference(name: str) -> HubReference | None:
    """None for a name that has none of the forms."""
    host = _HOST.match(name)
    if host:
        name = re.split(r"[?#]", name[host.end() :])[0].rstrip("/")
    match = _REFERENCE.fullmatch(name)
    if not match or (match["view"] and not host):
        return None
    gguf = match["gguf"] or unquote(match["path"] or "")
    if not gguf.lower().endswith(".gguf"):
        # Ollama's clients add "latest". Any other file in a URL stands for its repository.
        says_nothing = gguf == "latest" or match["view"] in ("blob", "resolve")
        gguf = "" if says_nothing else gguf.upper()
    revision = unquote(match["revision"] or "main")
    return HubReference(match["repository"], gguf or None, None if revision == "main" else revision)


def short_reference(name: str) -> str:
    """One spelling for all that mean the same. Only a URL can name a revision, so such a one stays."""
    reference = parse_reference(name)
    if reference is None or reference.revision:
        return name
    return f"{reference.repository}:{reference.gguf}" if reference.gguf else reference.repository


def is_surely_a_model(text: str) -> bool:
    """Whether it is one word that names a GGUF file, or that begins as the Hub's URLs do."""
    return len(text.split()) == 1 and (text.lower().endswith(".gguf") or bool(_HOST.match(text)))
