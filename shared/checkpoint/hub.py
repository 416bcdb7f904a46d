"""Checkpoints on the Hugging Face Hub, through its own cache."""

import io
import logging
import os
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, tqdm  # type: ignore[attr-defined]

from shardctl.shared.checkpoint.repository import Repository, TransientError, stream_file
from shardctl.shared.errors import ModelError, ModelNotFoundError
from shardctl.shared.models.aliases import suggestion
from shardctl.shared.models.spec import Source

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 30
_PROXY_VARIABLES = ("all_proxy", "https_proxy", "http_proxy", "no_proxy")


class _ProxySettingError(ModelError):
    """Proxy variables with which no request can be made."""


def _set_timeout(request: httpx2.Request) -> None:
    """The library's own calls would otherwise wait for ever on a server that says nothing."""
    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {phase: seconds or _TIMEOUT_SECONDS for phase, seconds in limits.items()}


def _prepare_session(model: str) -> None:
    """The library makes its HTTP client on first use, from the proxy variables."""
    try:
        hooks = hub.get_session().event_hooks["request"]
    except (ImportError, ValueError, httpx2.InvalidURL) as error:
        # Their values are left out, since they may hold a password.
        names = " or ".join(sorted(name for name in os.environ if name.lower() in _PROXY_VARIABLES))
        advice = (
            "A SOCKS proxy needs `pip install socksio`."
            if isinstance(error, ImportError)
            else "A proxy's address has the form http://HOST:PORT or socks5://HOST:PORT."
        )
        raise _ProxySettingError(
            f"{model} cannot be downloaded with the setting in {names or 'the system proxy'}. {advice}"
        ) from None
    if _set_timeout not in hooks:
        hooks.append(_set_timeout)


@contextmanager
def _hub_errors(model: str) -> Iterator[None]:
    """Turn whatever the Hub, the network or the disk says into one clear error."""
    try:
        _prepare_session(model)
        yield
    except errors.GatedRepoError:
        raise ModelError(
            f"{model} is gated. Accept its licence at https://huggingface.co/{model}, and set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelNotFoundError(
            f"{model} is neither a folder nor a model on the Hugging Face Hub. Check the name; if it is private, "
            f"set HF_TOKEN.{suggestion(model)}"
        ) from None
    except errors.RevisionNotFoundError:
        raise ModelNotFoundError(f"{model} has no such revision. Check --revision.") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        answer = f"The Hugging Face Hub answered HTTP {status} for {model}."
        if status in (408, 429) or status >= 500:
            raise TransientError(f"{answer} Try again later.", _retry_after(error.response)) from None
        raise ModelError(f"{answer} Check the name and HF_TOKEN.") from None
    except (httpx2.ReadError, httpx2.ReadTimeout, httpx2.RemoteProtocolError):
        raise TransientError(f"The download of {model} was cut off. Try again later.") from None
    except (errors.RevisionResolutionError, errors.LocalEntryNotFoundError, ConnectionError, httpx2.HTTPError):
        reason = "HF_HUB_OFFLINE is set" if hub.is_offline_mode() else "the Hugging Face Hub cannot be reached"
        raise ModelError(f"{model} is not on this machine, and {reason}.{suggestion(model)}") from None
    except OSError as error:
        raise ModelError(f"{model} cannot be downloaded: {error.strerror or error}.") from None


def pin_commit(model: str, revision: str | None) -> Source:
    """If the Hub cannot be asked just now, the commit that it named last time serves."""
    api = hub.HfApi()
    try:
        with _hub_errors(model):
            return Source(model, api.resolve_revision(model, revision=revision).resolved)
    except (TransientError, _ProxySettingError) as error:
        with suppress(errors.RevisionResolutionError, errors.HFValidationError, OSError):
            commit = api.resolve_revision(model, revision=revision, local_files_only=True).resolved
            log.warning("%s Using the cached commit %s.", error, commit)
            return Source(model, commit)
        raise


class HubRepository(Repository):
    """The files of one commit on the Hub. Small ones go through its cache, and weights are read by byte range."""

    _has_answered = False  # whether a request for a range has ever reached a server

    @property
    def _model(self) -> str:
        """The repository's id, without the name of a GGUF file."""
        return self.source.location.partition(":")[0]

    @cached_property
    def files(self) -> dict[str, int]:
        if listing := self._stored_listing():
            return listing
        model = self._model
        commit = self.source.version
        with _hub_errors(model):
            snapshot = None
            with suppress(errors.LocalEntryNotFoundError):
                # This stores the listing too, so the model opens offline from now on.
                snapshot = hub.snapshot_download(
                    model, revision=commit, allow_patterns="config.json", tqdm_class=_SilentBar
                )
            if listing := self._stored_listing():
                return listing
            try:
                # Some mirrors list only a repository's top folder.
                entries = hub.HfApi().list_repo_tree(model, revision=commit)
                return {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}
            except (ConnectionError, httpx2.HTTPError):
                if snapshot is None:
                    raise
            # Offline, with a cache that has files and no listing.
            files = [file for file in Path(snapshot).rglob("*") if file.is_file()]
            return {file.relative_to(snapshot).as_posix(): file.stat().st_size for file in files}

    def _stored_listing(self) -> dict[str, int] | None:
        try:
            return {
                file.path: file.size for file in hub.get_cached_repo_tree(self._model, revision=self.source.version)
            }
        except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError, OSError):
            return None

    def has(self, name: str) -> bool:
        if "/" not in name or any("/" in file for file in self.files):
            return name in self.files
        if self.find(name):
            return True
        with _hub_errors(self._model):
            url = hub.hf_hub_url(self._model, name, revision=self.source.version)
            return hub.get_session().head(url, headers=build_hf_headers()).status_code != 404

    def is_known_to_have(self, name: str) -> bool:
        return name in (self._stored_listing() or ())

    def fetch(self, name: str) -> Path:
        model = self._model
        commit = self.source.version
        with suppress(errors.HFValidationError, OSError):
            if cached := self.find(name):
                return cached
        with _hub_errors(model):
            return Path(hub.hf_hub_download(model, name, revision=commit, tqdm_class=_SilentBar))

    def find(self, name: str) -> Path | None:
        cached = hub.try_to_load_from_cache(self._model, name, revision=self.source.version)
        return Path(cached) if isinstance(cached, str) else None

    def stream(self, name: str, start: int, end: int) -> Generator[bytes, None, None]:
        model = self._model
        commit = self.source.version
        if cached := self.find(name):
            yield from stream_file(cached, start, end)
            return
        url = hub.hf_hub_url(model, name, revision=commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with _hub_errors(model), self._request(url, headers) as response:
            hf_raise_for_status(response)
            at = _first_byte(response)
            if not 0 <= at <= start:
                raise TransientError(f"The Hugging Face Hub sent the wrong byte range of {name} of {model}.")
            for piece in response.iter_bytes():  # a server that ignores ranges starts from the beginning
                yield piece[max(start - at, 0) : end - at]
                at += len(piece)
                if at >= end and response.status_code != 206:
                    break
        if at < end:
            raise TransientError(f"The download of {name} of {model} was cut off at byte {at:,}. Try again later.")

    @contextmanager
    def _request(self, url: str, headers: dict[str, str]) -> Iterator[httpx2.Response]:
        """A refused connection is worth a retry once the Hub has answered. Before, this machine may have no network."""
        try:
            with hub.get_session().stream("GET", url, headers=headers) as response:
                self._has_answered = True
                yield response
        except httpx2.ConnectError as error:
            was_redirected = error.request.url != httpx2.URL(url)
            if not (was_redirected or self._has_answered):
                raise
            raise TransientError(
                f"{error.request.url.host}, which serves the weights of {self.source.location}, cannot be reached. "
                "Try again later."
            ) from None


def _first_byte(response: httpx2.Response) -> int:
    """The offset in the file at which a response begins, or -1 if it does not say."""
    if response.status_code != 206:
        return 0
    stated = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
    return int(stated[1]) if stated else -1


def _retry_after(response: httpx2.Response) -> float | None:
    """The seconds that a rate limit says to wait, if it does."""
    if response.status_code != 429:
        return None
    stated = re.fullmatch(r"(\d+)", response.headers.get("Retry-After", ""))
    if not stated:
        stated = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
    return float(stated[1]) if stated else None


class _SilentBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"file": io.StringIO(), "disable": True})  # type: ignore[no-untyped-call]
