"""The settings that decide a batch's answers, as the first line of its output keeps them."""

from typing import Any

from shardctl.cli.batch.prompts import digest_of
from shardctl.cli.options import AnswerOptions

_OPTIONS = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "system", "think")


def settings_of(options: AnswerOptions, model: str, version: str) -> dict[str, Any]:
    """Those that are given. The options for caches and drafts change no answer, and so are not among them."""
    settings: dict[str, Any] = {"model": model, "version": version}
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
            label = "the model's version" if name == "version" else f"--{name.replace('_', '-')}"
            return f"{label} was {_shown(saved.get(name))}, and now is {_shown(current.get(name))}"
    return None


def _shown(value: object) -> str:
    return "not given" if value is None else f"{value!r:.200}"
