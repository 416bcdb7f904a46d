"""Lets a model write a tool's arguments in any order. llguidance's own JSON objects keep to the schema's."""

import hashlib
import json
from collections.abc import Callable

from shardctl.broker.text.schemas import ANNOTATIONS, Schema, walk

_MAX_ARGUMENTS = 64  # the bits in a rule's parameter
_DEFINITIONS = ("$defs", "definitions")
_PLAIN_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$schema", *_DEFINITIONS, *ANNOTATIONS}


def can_reorder(schema: Schema) -> bool:
    """Say whether this is a closed object whose properties can each be matched apart from the others."""
    properties = schema.get("properties", {})
    references = [str(node["$ref"]) for _, node in walk(schema) if "$ref" in node]
    return (
        set(schema) <= _PLAIN_KEYWORDS
        and schema.get("additionalProperties") is False
        and 2 <= len(properties) <= _MAX_ARGUMENTS
        and set(schema.get("required", ())) <= set(properties)
        and all(reference.startswith(("#/$defs/", "#/definitions/")) for reference in references)
    )


def any_order_rules(name: str, schema: Schema, rule_of: Callable[[Schema], str]) -> list[str]:
    """Define `name` as the object. The parameter of `name_rest` has a bit for each key that has been written."""
    required = set(schema.get("required", ()))
    keys = sorted(schema["properties"], key=lambda key: key not in required)
    definitions = {keyword: schema[keyword] for keyword in _DEFINITIONS if keyword in schema}
    rules = []
    first = [] if required else ['"}"']
    rest = [f'"}}" %if is_ones([0:{len(required)}])' if required else '"}"']
    for bit, key in enumerate(keys):
        value = schema["properties"][key]
        if isinstance(value, dict):
            value = {keyword: part for keyword, part in value.items() if keyword not in ANNOTATIONS}
        has_references = any("$ref" in node for _, node in walk(value))
        value_rule = rule_of({"allOf": [value]} | (definitions if has_references else {}))
        # Most arguments are alike. Named by its content, a rule is compiled once for all the tools.
        value_name = f"value_{hashlib.sha256(value_rule.encode()).hexdigest()[:24]}"
        rules.append(f"{value_name}: {value_rule}")
        label = json.dumps(json.dumps(key, ensure_ascii=False) + ": ", ensure_ascii=False)
        rules.append(f"{name}_{bit}: {label} {value_name}")
        first.append(f"{name}_{bit} {name}_rest::{1 << bit:#x}")
        rest.append(f'", " {name}_{bit} {name}_rest::set_bit({bit}) %if bit_clear({bit})')
    rules.append(f'{name}: "{{" ({" | ".join(first)})')
    rules.append(f"{name}_rest::_: {' | '.join(rest)}")
    return list(dict.fromkeys(rules))
