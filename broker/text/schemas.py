"""Turns a JSON schema into a rule of a grammar, and finds the keywords in it that cannot be enforced."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from shardctl.broker.text.grammar_trials import Trials
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.schema_limits import resolve

Schema = dict[str, Any]

# Given a free hand with white space, small models fill their budget with it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# The keywords that hold schemas: by name, and singly or in a list.
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")
DEFINITIONS = ("$defs", "definitions")
ANNOTATIONS = ("title", "description", "default", "examples")


class SchemaCompiler:
    """Writes the rules for one schema. A lenient one passes over a keyword that a strict one refuses."""

    def __init__(self, trials: Trials, what: str, is_lenient: bool) -> None:
        self._trials = trials
        self._what = what  # how errors name the schema
        self._is_lenient = is_lenient

    def enforceable(self, schema: Schema) -> Schema:
        """Return a copy of the schema that compiles."""
        try:
            schema = dict(json.loads(json.dumps(schema, allow_nan=False)))
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"{self._what} is not JSON: {error}.") from None
        self._drop_circular_references(schema)
        if self._problem(schema):
            for path, node in walk(schema):
                self._drop_unenforceable(node, path, schema)
        for _, node in walk(schema):
            self._inline_exhausted_patterns(node)
        if problem := self._problem(schema):
            if self._is_lenient:
                return {"type": "object"}  # no single keyword is at fault
            raise InvalidRequestError(f"{self._what} cannot be enforced: {summary(problem)}")
        return schema

    def rule(self, schema: Schema) -> str:
        options = _SPACING | {"lenient": self._is_lenient, "coerce_one_of": self._is_lenient}
        return f"%json {json.dumps(schema | {'x-guidance': options})}"

    def pass_over(self, keyword: str, value: Any, path: str, reason: str) -> None:
        """Accept that a keyword is not enforced, or refuse it if the schema is strict."""
        if not self._is_lenient:
            shown = value if isinstance(value, str) else json.dumps(value)
            raise InvalidRequestError(
                f"{self._what} cannot be enforced: {keyword:.80} `{shown:.200}` at {path:.200}: {reason}"
            )

    def _problem(self, schema: Schema, text: str = "") -> str:
        return self._trials.problem(f"start: {self.rule(schema)}", text)

    def _drop_circular_references(self, root: Schema) -> None:
        """Remove references that lead only back to themselves. They compile, and leave an answer no way on."""
        followed: set[int] = set()
        for path, node in walk(root):
            chain: set[int] = set()
            link: Any = node
            while isinstance(link, dict) and "$ref" in link and id(link) not in followed:
                followed.add(id(link))
                chain.add(id(link))
                target = resolve(root, link["$ref"])
                if id(target) in chain:
                    self._drop(link, "$ref", path, "it leads back to itself")
                link = target

    def _drop_unenforceable(self, node: Schema, path: str, root: Schema) -> None:
        """Remove the keywords of this one subschema that do not compile, or refuse the first of them."""
        if "$ref" in node and not _may_resolve(root, node["$ref"]):
            self._drop(node, "$ref", path, "it points to nothing in the schema")
        if self._is_lenient:
            _replace_subschemas(node, lambda child: child if isinstance(child, dict | bool) else True)
        outline = _outline(node)
        if not self._problem(outline):
            return
        kept: Schema = {}
        for keyword in sorted(outline, key=lambda keyword: keyword != "type"):
            if keyword not in node:
                continue
            if problem := self._problem(kept | {keyword: outline[keyword]}):
                self._drop(node, keyword, path, summary(problem))
            else:
                kept[keyword] = outline[keyword]

    def _drop(self, node: Schema, keyword: str, path: str, reason: str) -> None:
        self.pass_over(keyword, node.pop(keyword), path, reason)
        if keyword == "patternProperties":  # or the keys that it allowed would be ruled out
            node.pop("additionalProperties", None)

    def _inline_exhausted_patterns(self, node: Schema) -> None:
        """Move each of `patternProperties` that matches only declared keys into those properties.

        Otherwise the grammar allows a comma after the last property, and then has no key to offer.
        """
        patterns, properties = node.get("patternProperties"), node.get("properties")
        if not isinstance(patterns, dict) or not isinstance(properties, dict):
            return
        for pattern in list(patterns):
            key_schema = {"type": "string", "pattern": pattern}
            keys = [key for key in properties if not self._problem(key_schema, json.dumps(key, ensure_ascii=False))]
            closed = {
                "properties": {key: {"const": 0} for key in keys},
                "patternProperties": {pattern: True},
                "additionalProperties": False,
            }
            up_to_next_key = json.dumps(dict.fromkeys(keys, 0), ensure_ascii=False).removesuffix("}") + ', "'
            if keys and self._problem(closed, up_to_next_key):
                value_schema = patterns.pop(pattern)
                for key in keys:
                    properties[key] = {"allOf": [properties[key], value_schema]}


def summary(problem: str) -> str:
    """Return the cause in one of llguidance's errors, without the grammar that it quotes."""
    if "grammar.symbols.len()" in problem:  # an assertion's text
        return "the grammar is too large. Send fewer tools or properties."
    first, *rest = problem.split("\n")
    cause = next((line.removeprefix("error: ") for line in rest if line.startswith("error: ")), first)
    return cause.rpartition("failed to compile JSON schema: ")[2][:300]


def _may_resolve(root: Schema, reference: Any) -> bool:
    is_anchor = isinstance(reference, str) and reference.startswith("#") and "/" not in reference
    return is_anchor or "$id" in root or isinstance(resolve(root, reference), dict | bool)


def walk(node: Any, path: str = "#") -> Iterator[tuple[str, Schema]]:
    """Yield a schema and then its subschemas, each with its path. The caller may edit the one in hand."""
    if isinstance(node, list):
        for index, child in enumerate(node):
            yield from walk(child, f"{path}/{index}")
    elif isinstance(node, dict):
        yield path, node
        for keyword, value in node.items():
            if keyword in _SUBSCHEMAS:
                yield from walk(value, f"{path}/{keyword}")
            elif keyword in _NAMED_SUBSCHEMAS and isinstance(value, dict):
                for name, child in value.items():
                    yield from walk(child, f"{path}/{keyword}/{name}")


def _replace_subschemas(node: Schema, replace: Callable[[Any], Any]) -> None:
    for keyword, value in node.items():
        if keyword in _SUBSCHEMAS:
            node[keyword] = [replace(child) for child in value] if isinstance(value, list) else replace(value)
        elif keyword in _NAMED_SUBSCHEMAS and isinstance(value, dict):
            node[keyword] = {name: replace(child) for name, child in value.items()}


def _outline(node: Schema) -> Schema:
    """Return a schema's own constraints, with anything allowed in the place of each subschema."""
    outline = {keyword: value for keyword, value in node.items() if keyword not in (*ANNOTATIONS, "$ref")}
    _replace_subschemas(outline, lambda child: True if isinstance(child, dict) else child)
    if isinstance(outline.get("oneOf"), list):  # alternatives that allow anything would overlap
        outline["oneOf"] = outline["oneOf"][:1]
    return outline
