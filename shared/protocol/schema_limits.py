"""Bounds on the JSON schemas of one request, checked before a template or a grammar is made of them."""

from typing import Any
from urllib.parse import unquote

from shardctl.shared.errors import InvalidRequestError

MAX_SCHEMA_BYTES = 2_000_000  # of JSON: the tools with their descriptions, and the response schema
MAX_SCHEMA_DEPTH = 256  # objects and arrays within each other, where a reference holds what it points to


def check_depth(schema: dict[str, Any], what: str) -> None:
    """Refuse a schema that is nested too deeply. A recursive reference is followed only once."""
    _DepthCheck(schema, what).height_of(schema, 0)


class _DepthCheck:
    """One walk through a schema. A recursive closure would be a cycle, which keeps the schema until a collection."""

    def __init__(self, schema: dict[str, Any], what: str) -> None:
        self._schema = schema
        self._what = what
        self._heights: dict[int, int] = {}  # by identity: the levels from an object or array downwards

    def height_of(self, node: Any, depth: int) -> int:
        if not isinstance(node, dict | list | tuple):
            return 0
        heights = self._heights
        if depth + heights.get(id(node), 1) > MAX_SCHEMA_DEPTH:
            raise InvalidRequestError(
                f"{self._what} is nested more than {MAX_SCHEMA_DEPTH} levels deep, references included."
            )
        if id(node) not in heights:
            heights[id(node)] = 0  # what a reference back to it adds
            children = [*node.values(), resolve(self._schema, node.get("$ref"))] if isinstance(node, dict) else node
            below = 0
            for child in children:
                below = max(below, self.height_of(child, depth + 1))
            heights[id(node)] = below + 1
        return heights[id(node)]


def resolve(root: dict[str, Any], reference: Any) -> Any:
    """Return what a reference such as `#/$defs/name` points to, or None if it is no JSON pointer into `root`."""
    if not isinstance(reference, str):
        return None
    start, *steps = unquote(reference).split("/")
    node: Any = root if start == "#" else None
    for step in steps:
        try:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
    return node
