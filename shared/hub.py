"""Checkpoints on the Hugging Face Hub, through its own cache."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, tqdm  # type: ignore[attr-defined]

from shardctl.shared.errors import ModelError, ModelNotFoundError
from shardctl.shared.model import Source
from shardctl.shared.repository import Repository, read_range

_TIMEOUT_SECONDS = 30


def _limit_wait(request: httpx2.Request) -> None:
    """The library's own calls would otherwise wait for ever on a server that says nothing."""
    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {phase: seconds or _TIMEOUT_SECONDS for phase, seconds in limits.items()}


@contextmanager
def _asking_hub(model: str) -> Iterator[None]:
    """Turn whatever the Hub, the network or the disk says into one clear error."""
    hooks = hub.get_session().event_hooks["request"]
    if _limit_wait not in hooks:
        hooks.append(_limit_wait)
    try:
        yield
    except errors.GatedRepoError:
        raise ModelError(
            f"{model} is gated. Accept its licence at https://huggingface.co/{model}, and set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelNotFoundError(
            f"{model} is neither a folder nor a model on the Hugging Face Hub. Check the name; if it is private, "
            "set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise ModelNotFoundError(f"{model} has no such revision. Check --revision.") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        remedy = "Check the name and HF_TOKEN." if status in (401, 403, 404) else "Try again later."
        raise ModelError(f"The Hugging Face Hub answered HTTP {status} for {model}. {remedy}") from None
    except (errors.RevisionResolutionError, errors.LocalEntryNotFoundError, ConnectionError, httpx2.HTTPError):
        reason = "HF_HUB_OFFLINE is set" if hub.is_offline_mode() else "the Hugging Face Hub cannot be reached"
        raise ModelError(f"{model} is not on this machine, and {reason}.") from None
    except OSError as error:
        raise ModelError(f"{model} cannot be downloaded: {error.strerror or error}.") from None


def pin(model: str, revision: str | None) -> Source:
    with _asking_hub(model):
        return Source(model, hub.HfApi().resolve_revision(model, revision=revision).resolved)


class HubRepository(Repository):
    @cached_property
    def files(self) -> dict[str, int]:
        model, commit = self.source.location, self.source.version
        with _asking_hub(model):
            try:
                return {file.path: file.size for file in hub.get_cached_repo_tree(model, revision=commit)}
            except errors.CachedRepoTreeNotFoundError:
                # This stores the listing too, so the model opens offline from now on.
                snapshot = hub.snapshot_download(
                    model, revision=commit, allow_patterns="config.json", tqdm_class=_silent_bar(None)
                )
            try:
                return {file.path: file.size for file in hub.get_cached_repo_tree(model, revision=commit)}
            except errors.CachedRepoTreeNotFoundError:  # offline, with a cache that an older library filled
                return {file.name: file.stat().st_size for file in Path(snapshot).iterdir()}

    def fetch(self, name: str, on_bytes: Callable[[int], None] | None = None) -> Path:
        model, commit = self.source.location, self.source.version
        with _asking_hub(model):
            if on_bytes and not isinstance(hub.try_to_load_from_cache(model, name, revision=commit), str):
                on_bytes(0)  # another worker on this machine may be the one that downloads, while this one waits
            return Path(hub.hf_hub_download(model, name, revision=commit, tqdm_class=_silent_bar(on_bytes)))

    def read(self, name: str, start: int, end: int) -> bytes:
        model, commit = self.source.location, self.source.version
        cached = hub.try_to_load_from_cache(model, name, revision=commit)
        if isinstance(cached, str):
            return read_range(Path(cached), start, end)
        url = hub.hf_hub_url(model, name, revision=commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
        with _asking_hub(model), hub.get_session().stream("GET", url, headers=headers) as response:
            hf_raise_for_status(response)
            if response.status_code == 206:
                return response.read()
        return read_range(self.fetch(name), start, end)  # the server ignores ranges


def _silent_bar(on_bytes: Callable[[int], None] | None) -> type[tqdm]:
    furthest = 0  # a download through Xet has two bars, for the transfer and for the file

    class SilentBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            self.n += n or 0
            furthest = max(furthest, int(self.n))
            if on_bytes:
                on_bytes(furthest)

    return SilentBar
