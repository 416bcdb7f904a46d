"""The grammar of arguments in a relative of JSON: keys are bare, and a string stands unescaped between two tags."""

import json
from typing import Any

from shardctl.broker.text.argument_types import (
    Branch,
    all_of,
    arguments_in,
    branches,
    listed_values,
    type_of,
    types_in,
)
from shardctl.broker.text.bare_strings import NOT_JSON, BareStrings
from shardctl.broker.text.grammar_trials import Trials
from shardctl.broker.text.rules import Rules, name_of, quoted
from shardctl.broker.text.schemas import Schema, SchemaCompiler
from shardctl.broker.text.tool_call_formats import QuoteTag

_UNDECLARED_KEY = r"/[^\s<>:,{}\[\]]+:/"
_SCALARS = {"null", "boolean", "integer", "number"}
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_UNENFORCED_KEYWORDS = ("oneOf", "prefixItems", "patternProperties", "minProperties", "maxProperties")
# Alternatives and references can multiply without bound. What lies past these limits may be any value.
_MAX_SUBSCHEMAS = 2000
_MAX_DEPTH = 48


class QuotedRules:
    """Writes the rules for the arguments of one tool. Keys may come in any order."""

    def __init__(self, quote: QuoteTag, compiler: SchemaCompiler, trials: Trials, root: Schema, rules: Rules) -> None:
        self._quote = quote
        self._compiler = compiler
        self._trials = trials
        self._strings = BareStrings(quote.tag, compiler, trials)
        self._root = root
        self._root_name = name_of(json.dumps(root))
        self._rules = rules
        self._begun: set[str] = set()

    def arguments(self) -> str:
        ways = [branch for branch in branches(self._root, self._root) if "object" in types_in(branch)]
        objects = [each for branch in ways for each in self._alternatives(branch, "#", depth=0)]
        if not objects:
            self._compiler.pass_over("the schema", self._root, "#", "no value fits it")
        return self._rules.rule(" | ".join(objects or self._object([], "#", depth=0)))

    def _value(self, schema: Any, path: str = "#", depth: int = 0) -> str | None:
        """Match a subschema. None if no value fits it."""
        ways = [branch for branch in branches(schema, self._root) if types_in(branch)]
        if not ways:
            return None
        name = name_of(self._root_name + json.dumps(schema))
        if name in self._begun:
            return name
        if schema is not True and (depth > _MAX_DEPTH or len(self._begun) > _MAX_SUBSCHEMAS):
            self._compiler.pass_over("the schema", schema, path, "it has too many alternatives")
            return self._value(True)
        self._begun.add(name)
        alternatives = [each for branch in ways for each in self._alternatives(branch, path, depth + 1)]
        if not alternatives:
            self._compiler.pass_over("the schema", schema, path, "no value fits it")
            alternatives = [f"{self._value(True)}"]
        self._rules.define(name, " | ".join(alternatives))
        return name

    def _alternatives(self, branch: Branch, path: str, depth: int) -> list[str]:
        for part in branch:
            for keyword in _UNENFORCED_KEYWORDS:
                if keyword in part:
                    self._compiler.pass_over(keyword, part[keyword], path, NOT_JSON)
        types = types_in(branch)
        alternatives = []
        if "string" in types:
            draft = self._rules.draft()
            string = self._strings.closed(draft, [self._strings.text(draft, branch, path)])
            if not self._trials.problem(draft.source(string)):
                self._rules.keep(draft)
                alternatives.append(f"{self._rules.literal(self._quote.tag)} {string}")
        if scalars := sorted(types & _SCALARS):
            kept = (*_NUMBER_KEYWORDS, "enum", "const")
            parts = [{keyword: part[keyword] for keyword in kept if keyword in part} for part in branch]
            scalar = self._compiler.rule({"type": scalars, "allOf": [True, *filter(None, parts)]})
            if not self._trials.problem(f"start: {scalar}"):
                alternatives.append(self._rules.rule(scalar))
        if lists := [values for part in branch if (values := listed_values(part)) is not None]:
            common = [value for value in lists[0] if all(value in values for values in lists)]
            structures = [value for value in common if type_of(value) in types & {"array", "object"}]
            return alternatives + [self._rules.literal(self._quote.write(value)) for value in structures]
        if "array" in types:
            alternatives += self._array(branch, path, depth)
        if "object" in types:
            alternatives += self._object(branch, path, depth)
        return alternatives

    def _array(self, branch: Branch, path: str, depth: int) -> list[str]:
        least = max((int(part["minItems"]) for part in branch if "minItems" in part), default=0)
        most = min((int(part["maxItems"]) for part in branch if "maxItems" in part), default=None)
        items = [part["items"] for part in branch if "items" in part and "prefixItems" not in part]
        alternatives = [] if least else ['"[" "]"']
        if (most is None or most >= max(least, 1)) and (item := self._value(all_of(items), f"{path}/items", depth)):
            alternatives.append(f'"[" {self._rules.repeated(item, quoted(","), max(least, 1), most)} "]"')
        return alternatives

    def _object(self, branch: Branch, path: str, depth: int) -> list[str]:
        arguments = arguments_in(branch)
        entries = {}
        for key, schema in arguments.properties.items():
            if ":" in key or key.startswith("}"):
                self._compiler.pass_over("the key", key, f"{path}/properties", "it holds the text that ends a key")
            elif value := self._value(schema, f"{path}/properties/{key}", depth):
                entries[key] = f"{quoted(key + ':')} {value}"
            elif key in arguments.required:
                return []
        other = None
        if value := self._value(arguments.others, f"{path}/additionalProperties", depth):
            declared = " | ".join(quoted(key + ":") for key in arguments.properties)
            key = self._rules.terminal(f"{_UNDECLARED_KEY} & ~({declared})") if declared else _UNDECLARED_KEY
            other = f"{key} {value}"
        return [f'"{{" {self._rules.members(entries, arguments.required, other, quoted(","))} "}}"']
