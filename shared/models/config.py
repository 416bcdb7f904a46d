"""The settings of a config.json, read by type."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from shardctl.shared.errors import ModelError

_Value = TypeVar("_Value")


class Config:
    """A checkpoint's config.json, or a section of it. A null reads as no value, and a wrong type is named."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = dict(values)

    def required(self, key: str, kind: type[_Value]) -> _Value:
        value = self.optional(key, kind)
        if value is None:
            raise ModelError(f"config.json has no {key!r}.")
        return value

    def optional(self, key: str, kind: type[_Value]) -> _Value | None:
        if self.values.get(key) is None:
            return None
        try:
            return msgspec.convert(self.values[key], kind)
        except msgspec.ValidationError as error:
            raise ModelError(f"config.json is not valid: {key} is {self.values[key]!r:.80}. {error}.") from None

    def get(self, key: str, default: _Value) -> _Value:
        """A value of the default's type."""
        value = self.optional(key, type(default))
        return default if value is None else value

    def flag(self, key: str) -> bool:
        return bool(self.values.get(key))

    def section(self, key: str) -> dict[str, Any]:
        return self.optional(key, dict) or {}

    def require_value(self, key: str, supported: object) -> None:
        """Refuse any other value."""
        if self.values.get(key) not in (None, supported):
            raise unsupported(key, self.values[key])


def unsupported(key: str, value: object) -> ModelError:
    """A feature that is not implemented is refused by name, never ignored."""
    return ModelError(f"config.json sets {key} to {value!r:.80}, which is not supported.")
