"""The settings that decide a batch's answers, as the first line of its output keeps them."""

from typing import Any

from shardctl.cli.batch.prompts import digest_of
from shardctl.cli.options import AnswerOptions
from shardctl.shared.protocol.status import ModelStatus

_OPTIONS = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "system", "think")
_NOT_OPTIONS = {"version": "the model's version", "dtype": "the model's dtype", "adapter": "the model's adapter"}


def settings_of(options: AnswerOptions, model: ModelStatus) -> dict[str, Any]:
    """Those that are given. The options for caches and drafts change no answer, and so are not among them."""
    settings = {"model": model.id} | {name: getattr(model, name) for name in _NOT_OPTIONS}
    settings |= {name: getattr(options, name) for name in _OPTIONS}
    settings |= {
        "image": list(map(digest_of, options.pictures)) or None,
        "raw": options.raw or None,
        "json": options.json or None,
    }
    return {name: value for name, value in settings.items() if value is not None}


def first_difference(saved: dict[str, Any], current: dict[str, Any]) -> str | None:
    for name in current | saved:
        if saved.get(name) != current.get(name):
            label = _NOT_OPTIONS.get(name, f"--{name.replace('_', '-')}")
            return f"{label} was {_shown(saved.get(name))}, and now is {_shown(current.get(name))}"
    return None


def _shown(value: object) -> str:
    return "not given" if value is None else f"{value!r:.200}"
