"""The recordings of releases, and how today's behaviour is compared with one."""

import json
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).with_name("releases")


@dataclass(frozen=True)
class Release:
    """The recordings of one release."""

    name: str

    @property
    def folder(self):
        return FOLDER / self.name

    def read(self, subject):
        return json.loads((self.folder / f"{subject}.json").read_text("utf-8"))

    def write(self, subject, value):
        (self.folder / f"{subject}.json").write_text(_format(as_json(value)) + "\n", "utf-8")

    def __str__(self):
        return self.name


RELEASES = [Release(folder.name) for folder in sorted(FOLDER.glob("*/"))]


def cases(subject):
    """Test parameters: each release, with each key of one of its recordings."""
    return [(release, name) for release in RELEASES for name in release.read(subject)]


def as_json(value):
    """With lists in place of tuples, as a recording has them."""
    return json.loads(json.dumps(value))


def changes(recorded, today, path=""):
    """A line for each recorded value that is gone or different. A mapping may gain keys; a list may not grow."""
    if isinstance(recorded, dict) and isinstance(today, dict):
        found = [f"{path}/{key} is gone" for key in recorded if key not in today]
        for key in recorded.keys() & today.keys():
            found += changes(recorded[key], today[key], f"{path}/{key}")
        return found
    if isinstance(recorded, list) and isinstance(today, list) and len(recorded) == len(today):
        return [line for i, item in enumerate(recorded) for line in changes(item, today[i], f"{path}/{i}")]
    if type(recorded) is type(today) and recorded == today:
        return []
    return [f"{path} was {recorded!r}, and is {today!r}"]


def field_types(value, path=""):
    """The type of every field, by a path such as `/workers/*/name`. A field that is always null has None."""
    types = {path or "/": None if value is None else type(value).__name__}
    if isinstance(value, dict):
        for key, item in value.items():
            types |= field_types(item, f"{path}/{key}")
    elif isinstance(value, list):
        for item in value:
            for inner, name in field_types(item, f"{path}/*").items():
                types[inner] = types.get(inner) or name
    return types


def type_changes(recorded, today):
    """A line for each of the recorded `field_types` that is gone or different."""
    found = []
    for path, name in recorded.items():
        if path not in today:
            found.append(f"{path} is gone")
        elif name not in (None, today[path]):
            found.append(f"{path} was {name}, and is {today[path]}")
    return found


def _format(value, indent=""):
    """JSON with a line for each short value, so that two releases can be compared with diff."""
    line, inner = json.dumps(value), indent + " "
    is_nested_list = isinstance(value, list) and any(isinstance(item, list | dict) for item in value)
    if len(line) > 160 and isinstance(value, dict):
        items = [f"{inner}{json.dumps(key)}: {_format(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if len(line) > 160 and is_nested_list:
        return "[\n" + ",\n".join(inner + _format(item, inner) for item in value) + f"\n{indent}]"
    return line
