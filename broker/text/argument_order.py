"""Lets a model write the keys of JSON arguments in any order. llguidance's own objects keep to the schema's."""

import json
from typing import Any

from shardctl.broker.text.argument_types import types_of
from shardctl.broker.text.rules import MAX_IN_ANY_ORDER, Rules, name_of, quoted
from shardctl.broker.text.schemas import ANNOTATIONS, DEFINITIONS, Schema, SchemaCompiler, walk
from shardctl.shared.protocol.schema_limits import resolve

MAX_DEPTH = 24  # subschemas within each other; deeper ones keep their order
_NEUTRAL_KEYWORDS = {"$schema", *DEFINITIONS, *ANNOTATIONS}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
_PLAIN_KEY = r'/"[^"\\\x00-\x1f\x7f]*": /'


class JsonRules:
    """Writes the rules for the JSON values of one tool. What it cannot take apart, it leaves to llguidance whole."""

    def __init__(self, rules: Rules, compiler: SchemaCompiler, root: Schema) -> None:
        self._rules = rules
        self._compiler = compiler
        self._root = root
        self._root_name = name_of(json.dumps(root))
        self._references: set[str] = set()  # the rules that have been begun

    def value(self, schema: Any, depth: int) -> str:
        """Match a subschema, with the keys in any order down to this depth."""
        return self._taken_apart(schema, depth) or self._whole(schema)

    def _whole(self, schema: Any) -> str:
        if schema is self._root:
            return self._rules.rule(self._compiler.rule(schema))
        if isinstance(schema, dict):
            schema = {keyword: part for keyword, part in schema.items() if keyword not in ANNOTATIONS}
        alone: Schema = {"allOf": [schema]}
        if any("$ref" in node for _, node in walk(schema)):
            alone = _with_root(schema, self._root)
        return self._rules.rule(self._compiler.rule(alone))

    def _taken_apart(self, schema: Any, depth: int) -> str | None:
        if not isinstance(schema, dict) or depth == 0:
            return None
        keywords = set(schema) - _NEUTRAL_KEYWORDS
        kind = schema.get("type")
        if keywords == {"$ref"} or (schema is self._root and keywords == {"$ref", "type"}):
            return self._reference(schema["$ref"], depth - 1)
        if keywords == {"allOf"} and len(schema["allOf"]) == 1:
            return self._taken_apart(schema["allOf"][0], depth - 1)
        if keywords == {"anyOf"}:
            return self._alternatives(schema["anyOf"], depth - 1)
        if kind in (["object", "null"], ["null", "object"], ["array", "null"], ["null", "array"]):
            structure = self._taken_apart(schema | {"type": "object" if "object" in kind else "array"}, depth)
            return structure and self._rules.rule(f'{structure} | "null"')
        if kind == "object" and keywords <= _OBJECT_KEYWORDS:
            return self._object(schema, depth - 1)
        if kind == "array" and keywords <= _ARRAY_KEYWORDS:
            return self._array(schema, depth - 1)
        return None

    def _reference(self, reference: str, depth: int) -> str | None:
        target = resolve(self._root, reference)
        if not isinstance(target, dict) or not types_of(target, self._root) <= {"object", "array", "null"}:
            return None
        name = name_of(self._root_name + reference)
        if name not in self._references:
            self._references.add(name)
            self._rules.define(name, self.value(target, depth))
        return name

    def _alternatives(self, options: list[Any], depth: int) -> str | None:
        """Take apart a structure whose alternatives are scalars. Two that begin alike would confuse the lexer."""
        structures = [option for option in options if types_of(option, self._root) & {"object", "array"}]
        if len(structures) != 1 or not (structure := self._taken_apart(structures[0], depth)):
            return None
        scalars = [option for option in options if option is not structures[0]]
        return self._rules.rule(f"{structure} | {self._whole({'anyOf': scalars})}") if scalars else structure

    def _object(self, schema: Schema, depth: int) -> str | None:
        properties = schema.get("properties", {})
        required = set(schema.get("required", ()))
        if not 1 <= len(properties) <= MAX_IN_ANY_ORDER or not required <= set(properties):
            return None
        labels = {key: quoted(json.dumps(key, ensure_ascii=False) + ": ") for key in properties}
        entries = {key: f"{labels[key]} {self.value(value, depth)}" for key, value in properties.items()}
        other = None
        if (others := schema.get("additionalProperties", True)) is not False:
            label = self._rules.terminal(f"{_PLAIN_KEY} & ~({' | '.join(labels.values())})")
            other = f"{label} {self.value(others, depth)}"
        members = self._rules.members(entries, required, other, separator='", "')
        return self._rules.rule(f'"{{" {members} "}}"')

    def _array(self, schema: Schema, depth: int) -> str | None:
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0 or not (item := self._taken_apart(schema.get("items"), depth)):
            return None
        items = self._rules.repeated(item, '", "', max(least, 1), None if most is None else int(most))
        return self._rules.rule(f'"[" {items} "]"' if least else f'"[" ({items})? "]"')


def _with_root(schema: Any, root: Schema) -> Schema:
    """Return a subschema as a schema of its own, together with what its references point to."""
    alone: Schema = json.loads(json.dumps({"allOf": [schema]}))
    names: dict[str, str] = {}
    definitions: Schema = {}
    pending = [alone]
    while pending:
        for _, node in walk(pending.pop()):
            for keyword in DEFINITIONS:
                node.pop(keyword, None)
            if (target := resolve(root, reference := node.get("$ref"))) is None:
                continue
            if (name := names.get(str(reference))) is None:
                name = names[str(reference)] = str(len(names))
                definitions[name] = json.loads(json.dumps(target))
                pending.append(definitions[name])
            node["$ref"] = f"#/$defs/{name}"
    return alone | {"$defs": definitions}
