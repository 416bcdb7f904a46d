"""The keywords of `load`, the command that they stand for, and when the wait for it is over."""

import os
from collections.abc import Sequence
from typing import Literal, TypedDict

from msgspec.structs import replace

from shardctl.client.keywords import build_struct, check_names
from shardctl.client.waiting import is_served
from shardctl.shared.errors import CapacityError, InvalidRequestError, ModelError, ModelNotFoundError
from shardctl.shared.models.aliases import full_name
from shardctl.shared.models.dtypes import Dtype
from shardctl.shared.models.references import local_reference
from shardctl.shared.protocol.messages import Load
from shardctl.shared.protocol.options import Objective, ServeOptions
from shardctl.shared.protocol.status import ModelStatus, Status

# After one of these, a model that was not served before is unloaded again.
LOAD_FAILURES = (ModelError, CapacityError, InvalidRequestError)

ModelPath = str | os.PathLike[str]


class LoadKwargs(TypedDict, total=False):
    """The keywords of `load`, which are the flags of `shardctl load`. None means the default."""

    name: str | Sequence[str] | None
    default: bool | None
    on_demand: bool | None
    keep_alive: float | str | None
    revision: str | None
    dtype: Dtype | Literal["auto"] | None
    context: int | None
    kv_tokens: int | None
    stages: int | None
    tensor_parallel: int | None
    replicas: int | None
    optimize: Objective | None
    draft: ModelPath | None
    mmproj: ModelPath | None
    adapter: ModelPath | None


def canonical_model_name(name: str) -> str:
    """Expand an alias, and make a path absolute, since the broker has another working folder."""
    local = local_reference(name)
    return local.absolute_name if local else full_name(name)


def served_name(status: Status, typed: str) -> str:
    """Return the name under which the broker serves, or would serve, what the user typed."""
    if any(typed == model.id or (model.options and typed in model.options.names) for model in status.models):
        return typed
    return canonical_model_name(typed)


def parse_serve_options(model: ModelPath, keywords: LoadKwargs) -> ServeOptions:
    check_names(keywords, LoadKwargs.__optional_keys__)
    names = keywords.get("name")
    given = {**keywords, "name": model, "names": [names] if isinstance(names, str) else names}
    paths = {key: os.fspath(value) for key, value in given.items() if isinstance(value, os.PathLike)}
    options = build_struct(ServeOptions, given | paths)
    options.check()
    return replace(
        options,
        name=canonical_model_name(options.name),
        names=tuple(dict.fromkeys(options.names)),
        draft=_unless_a_setting(options.draft),
        mmproj=_unless_a_setting(options.mmproj),
        adapter=options.adapter and canonical_model_name(options.adapter),
        on_demand=options.on_demand or options.keep_alive is not None,
    )


def _unless_a_setting(name: str) -> str:
    return name if name in ("auto", "off") else canonical_model_name(name)


class Loading:
    """One call of `load`, but for its waiting."""

    def __init__(self, model: ModelPath, keywords: LoadKwargs) -> None:
        self.options = parse_serve_options(model, keywords)
        self._typed = os.fspath(model)
        self._is_default = bool(keywords.get("default"))

    def command(self, id: str) -> Load:
        is_known_anyway = self.options.names or full_name(self._typed) == self.options.name
        return Load(id, self.options, other_name=None if is_known_anyway else self._typed, is_default=self._is_default)

    def find(self, status: Status) -> ModelStatus | None:
        return next((model for model in status.models if model.id == self.options.id), None)

    def is_over(self, status: Status) -> bool:
        """Say whether the model takes requests. Raise as soon as the workers that are present cannot hold it."""
        model = self.find(status)
        if model is None:
            raise ModelNotFoundError(f"{self.options.id} was unloaded.")
        return is_loaded(model, has_workers=bool(status.workers))


def is_loaded(model: ModelStatus, has_workers: bool) -> bool:
    """Raise if it has failed or, with `has_workers`, as soon as a model that is not on demand has a problem."""
    if model.problem and (model.state == "failed" or (has_workers and not model.on_demand)):
        raise model.problem.error()
    return is_served(model)
