"""The grammar of arguments that are written one by one between tags, with their strings bare."""

import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from shardctl.broker.text.argument_order import JsonRules
from shardctl.broker.text.argument_types import Branch, arguments_of, branches, listed_values, types_in
from shardctl.broker.text.grammar_trials import Trials
from shardctl.broker.text.rules import ANY_TEXT, MAX_IN_ANY_ORDER, NOTHING, Rules, quoted
from shardctl.broker.text.schemas import Schema, SchemaCompiler, summary
from shardctl.broker.text.tool_call_formats import ArgumentTags

_UNDECLARED_KEY = r"/[^\s<>]+/"
_PYTHON_CONSTANTS = {"boolean": '"True" | "False"', "null": '"None"'}
# These relate arguments to each other, and here each is matched by itself.
_JOINT_KEYWORDS = ("anyOf", "oneOf", "patternProperties", "minProperties", "maxProperties", "enum", "const")
_REASON = "this model writes arguments one by one, and not as JSON"
_ENDS_WITH_ANCHOR = re.compile(r"(?<!\\)(\\\\)*\$\Z")


class TaggedRules:
    """Writes the rules for the arguments of one tool."""

    def __init__(self, tags: ArgumentTags, compiler: SchemaCompiler, trials: Trials, root: Schema) -> None:
        self._tags = tags
        self._compiler = compiler
        self._trials = trials
        self._root = root
        self._arguments = arguments_of(root)
        for branch in branches(root, root):
            for keyword in _JOINT_KEYWORDS:
                for part in branch:
                    if part.get(keyword):
                        compiler.pass_over(keyword, part[keyword], "#", _REASON)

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
            return rules.in_any_order(
                required=[entry for key, entry in entries.items() if key in arguments.required],
                optional=[entry for key, entry in entries.items() if key not in arguments.required],
                repeated=other,
            )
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
            return self._bare(rules, ANY_TEXT)
        rules.keep(draft)
        return value

    def _value(self, rules: Rules, json_rules: JsonRules, key: str, schema: Any, depth: int) -> str | None:
        """Match one value and the tag after it."""
        texts = []
        types: set[str] = set()
        for branch in branches(schema, self._root):
            types |= (allowed := types_in(branch))
            if "string" in allowed:
                texts.append(self._string(rules, branch, f"#/properties/{key}"))
            if self._tags.python_constants and all(listed_values(part) is None for part in branch):
                texts += [spellings for name, spellings in _PYTHON_CONSTANTS.items() if name in allowed]
        if ANY_TEXT in texts:
            return self._bare(rules, ANY_TEXT)
        alternatives = [self._bare(rules, rules.terminal(" | ".join(texts)))] if texts else []
        if other_types := sorted(types - {"string"}):
            not_string = {"allOf": [schema], "type": other_types} if "string" in types else schema
            value = json_rules.value(not_string, max(depth - 1, 0))
            alternatives.append(f"{value} {rules.literal(self._tags.after_value)}")
        return rules.rule(" | ".join(alternatives)) if alternatives else None

    def _bare(self, rules: Rules, text: str) -> str:
        """Match a bare string and the tag after it. The parser ends the string at the first such tag."""
        end = self._tags.after_value
        if text != ANY_TEXT:
            text = rules.terminal(f"{text} & ~({ANY_TEXT} {quoted(end.rstrip())} {ANY_TEXT})")
        return rules.up_to(text, end)

    def _string(self, rules: Rules, branch: Branch, path: str) -> str:
        demands = []
        for part in branch:
            if (values := listed_values(part)) is not None:
                demands.append(f"({' | '.join(quoted(value) for value in values if isinstance(value, str))})")
            if "minLength" in part or "maxLength" in part:
                most = int(part["maxLength"]) if "maxLength" in part else ""
                demands.append(f"/(?s:.{{{int(part.get('minLength', 0))},{most}}})/")
            if "pattern" in part:
                search = _search_for(part["pattern"])
                if problem := self._trials.problem(f"start: {search}"):
                    self._compiler.pass_over("pattern", part["pattern"], path, summary(problem))
                else:
                    demands.append(search)
            if "format" in part:
                self._compiler.pass_over("format", part["format"], path, _REASON)
        return rules.terminal(" & ".join(demands)) if demands else ANY_TEXT


def _search_for(pattern: str) -> str:
    """Match a text in which a JSON schema's pattern is found."""
    before = after = "(?s:.*)"
    if pattern.startswith("^"):
        before, pattern = "", pattern[1:]
    if _ENDS_WITH_ANCHOR.search(pattern):
        after, pattern = "", pattern[:-1]
    return f"/{before}(?:{regex_to_lark(pattern, 'dw')}){after}/"
