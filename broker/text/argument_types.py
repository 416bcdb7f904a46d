"""What a schema says of a tool's arguments one by one, for formats in which only it tells `1` from `"1"`."""

from dataclasses import dataclass, field
from typing import Any

from shardctl.broker.text.schemas import Schema
from shardctl.shared.protocol.schema_limits import resolve

Branch = list[Schema]  # one way to fit a schema: a value fits the own keywords of each of these

_TYPE_NAMES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
ALL_TYPES = frozenset(_TYPE_NAMES.values())
# References and alternatives can multiply without bound. What lies past these limits allows anything.
_MAX_SUBSCHEMAS = 200
_MAX_BRANCHES = 200


@dataclass
class Arguments:
    """The properties of an object, gathered from all its branches."""

    properties: dict[str, Any] = field(default_factory=dict)
    required: set[str] = field(default_factory=set)
    others: Any = False  # the schema of the keys that are not declared

    def schema_of(self, key: str) -> Any:
        return self.properties.get(key, self.others)


def arguments_of(schema: Schema) -> Arguments:
    ways = [arguments_in(branch) for branch in branches(schema, schema)]
    if not ways:
        return Arguments()
    choices: dict[str, list[Any]] = {}
    for way in ways:
        for key, value in way.properties.items():
            choices.setdefault(key, []).append(value)
    return Arguments(
        properties={key: _joined("anyOf", values) for key, values in choices.items()},
        required=set.intersection(*(way.required for way in ways)),
        others=_joined("anyOf", [way.others for way in ways]),
    )


def arguments_in(branch: Branch) -> Arguments:
    demands: dict[str, list[Any]] = {}
    required: set[str] = set()
    for part in branch:
        if isinstance(part.get("properties"), dict):
            for key, value in part["properties"].items():
                demands.setdefault(key, []).append(value)
        required.update(key for key in _listed(part, "required") if isinstance(key, str))
    for part in branch:  # what one part does not declare must fit its `additionalProperties`
        if "additionalProperties" in part and not part.get("patternProperties"):
            own = part["properties"] if isinstance(part.get("properties"), dict) else {}
            for key in demands.keys() - own.keys():
                demands[key].append(part["additionalProperties"])
    stated = [part["additionalProperties"] for part in branch if "additionalProperties" in part]
    others = _joined("allOf", stated) if stated else not demands
    if any("patternProperties" in part and part["patternProperties"] for part in branch):
        others = True
    for key in sorted(required - demands.keys()):
        demands[key] = [others or True]
    return Arguments({key: _joined("allOf", values) for key, values in demands.items()}, required, others)


def all_of(schemas: list[Any]) -> Any:
    return _joined("allOf", schemas) if schemas else True


def _joined(keyword: str, schemas: list[Any]) -> Any:
    return schemas[0] if all(schema is schemas[0] for schema in schemas) else {keyword: schemas}


def branches(schema: Any, root: Schema) -> list[Branch]:
    """Multiply out a schema's `$ref`, `allOf`, `anyOf` and `oneOf`."""
    visited = 0

    def expand(node: Any) -> list[Branch]:
        nonlocal visited
        visited += 1
        if node is False:
            return []
        if not isinstance(node, dict) or visited > _MAX_SUBSCHEMAS:
            return [[]]
        choices = [[part] for part in _listed(node, "allOf")]
        choices += [options for keyword in ("anyOf", "oneOf") if (options := _listed(node, keyword))]
        if "$ref" in node:
            choices.append([resolve(root, node["$ref"])])
        found = [[node]]
        for options in choices[:_MAX_SUBSCHEMAS]:
            more = [branch for option in options[: _MAX_SUBSCHEMAS + 1] for branch in expand(option)]
            if len(found) * len(more) <= _MAX_BRANCHES:
                found = [left + right for left in found for right in more]
        return found

    return expand(schema)


def types_of(schema: Any, root: Schema) -> set[str]:
    """Return the types that a value may have. A number with no fraction is an `integer`."""
    return {name for branch in branches(schema, root) for name in types_in(branch)}


def types_in(branch: Branch) -> set[str]:
    types = set(ALL_TYPES)
    for part in branch:
        stated = {name for name in (part.get("type"), *_listed(part, "type")) if isinstance(name, str)} & ALL_TYPES
        if "number" in stated:
            stated.add("integer")
        if stated:
            types &= stated
        if (values := listed_values(part)) is not None:
            types &= set(map(type_of, values))
    return types


def type_of(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return _TYPE_NAMES.get(type(value), "")


def listed_values(schema: Schema) -> list[Any] | None:
    """Return the only values that a schema allows, if it lists them."""
    if "const" in schema:
        return [schema["const"]]
    return _listed(schema, "enum") or None


def _listed(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
