"""The grammar of arguments that are written one by one between tags, with their strings bare."""

from collections.abc import Callable
from typing import Any

from shardctl.broker.text.argument_order import JsonRules
from shardctl.broker.text.argument_types import arguments_of, branches, listed_values, types_in
from shardctl.broker.text.bare_strings import NOT_JSON, BareStrings
from shardctl.broker.text.grammar_trials import Trials
from shardctl.broker.text.rules import ANY_TEXT, MAX_IN_ANY_ORDER, NOTHING, Rules, quoted
from shardctl.broker.text.schemas import Schema, SchemaCompiler, summary
from shardctl.broker.text.tool_call_formats import ArgumentTags

_UNDECLARED_KEY = r"/[^\s<>]+/"
_PYTHON_CONSTANTS = {"boolean": '"True" | "False"', "null": '"None"'}
# These relate arguments to each other, and here each is matched by itself.
_JOINT_KEYWORDS = ("anyOf", "oneOf", "patternProperties", "minProperties", "maxProperties", "enum", "const")


class TaggedRules:
    """Writes the rules for the arguments of one tool."""

    def __init__(self, tags: ArgumentTags, compiler: SchemaCompiler, trials: Trials, root: Schema) -> None:
        self._tags = tags
        self._compiler = compiler
        self._trials = trials
        self._strings = BareStrings(tags.after_value, compiler, trials)
        self._root = root
        self._arguments = arguments_of(root)
        for branch in branches(root, root):
            for keyword in _JOINT_KEYWORDS:
                for part in branch:
                    if part.get(keyword):
                        compiler.pass_over(keyword, part[keyword], "#", NOT_JSON)

    def arguments(self, rules: Rules, depth: int) -> str:
        """Match all the arguments, in any order down to this depth."""
        draft = rules.draft()
        json_rules = JsonRules(draft, self._compiler, self._root)
        start = self._entries(draft, lambda key, schema: self._value(draft, json_rules, key, schema, depth), depth)
        if self._trials.problem(draft.source(start)):
            draft = rules.draft()
            start = self._entries(draft, lambda key, schema: self._tried_value(draft, key, schema), depth)
        rules.keep(draft)
        return start

    def _entries(self, rules: Rules, value_of: Callable[[str, Any], str | None], depth: int) -> str:
        arguments = self._arguments
        before_key, before_value = rules.literal(self._tags.before_key), rules.literal(self._tags.before_value)
        entries = {}
        for key, schema in arguments.properties.items():
            if self._tags.before_value in key:
                self._compiler.pass_over("the key", key, "#/properties", "it holds the text that ends a key")
            elif value := value_of(key, schema):
                entries[key] = f"{before_key} {quoted(key)} {before_value} {value}"
        other = None
        if value := value_of("*", arguments.others):
            declared = " | ".join(map(quoted, arguments.properties))
            key = rules.terminal(f"{_UNDECLARED_KEY} & ~({declared})") if declared else _UNDECLARED_KEY
            other = f"{before_key} {key} {before_value} {value}"
        if depth and 1 <= len(entries) <= MAX_IN_ANY_ORDER:
            return rules.members(entries, arguments.required, other, separator="")
        in_order = [entry if key in arguments.required else f"({entry})?" for key, entry in entries.items()]
        if other:
            in_order.append(f"({other})*")
        return rules.rule(" ".join(in_order) or NOTHING)

    def _tried_value(self, rules: Rules, key: str, schema: Any) -> str | None:
        """Like `_value`, but leave out an argument that no value fits."""
        draft = rules.draft()
        value = self._value(draft, JsonRules(draft, self._compiler, self._root), key, schema, depth=0)
        if value and (problem := self._trials.problem(draft.source(value))):
            if "Unsatisfiable" in problem and key not in self._arguments.required:
                return None
            self._compiler.pass_over("the schema", schema, f"#/properties/{key}", summary(problem))
            return self._strings.closed(rules, [ANY_TEXT])
        rules.keep(draft)
        return value

    def _value(self, rules: Rules, json_rules: JsonRules, key: str, schema: Any, depth: int) -> str | None:
        """Match one value and the tag after it."""
        texts = []
        types: set[str] = set()
        for branch in branches(schema, self._root):
            types |= (allowed := types_in(branch))
            if "string" in allowed:
                texts.append(self._strings.text(rules, branch, f"#/properties/{key}"))
            if self._tags.python_constants and all(listed_values(part) is None for part in branch):
                texts += [spellings for name, spellings in _PYTHON_CONSTANTS.items() if name in allowed]
        alternatives = [self._strings.closed(rules, texts)] if texts else []
        if ANY_TEXT not in texts and (other_types := sorted(types - {"string"})):
            not_string = {"allOf": [schema], "type": other_types} if "string" in types else schema
            value = json_rules.value(not_string, max(depth - 1, 0))
            alternatives.append(f"{value} {rules.literal(self._tags.after_value)}")
        return rules.rule(" | ".join(alternatives)) if alternatives else None
