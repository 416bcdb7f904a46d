"""The grammar of a string that is written without JSON's quotes and escapes, up to a closing tag."""

import re

from llguidance import regex_to_lark

from shardctl.broker.text.argument_types import Branch, listed_values
from shardctl.broker.text.grammar_trials import Trials
from shardctl.broker.text.rules import ANY_TEXT, Rules, quoted
from shardctl.broker.text.schemas import SchemaCompiler, summary

NOT_JSON = "this model does not write arguments as JSON"
_ENDS_WITH_ANCHOR = re.compile(r"(?<!\\)(\\\\)*\$\Z")
_COUNT = re.compile(r"(\d{1,9}),?\}")
# To count further while it also looks out for a tag, the lexer would run out of its budget in mid-answer.
_MAX_COUNT = 40


class BareStrings:
    """Writes the rules for the strings of one tool, which end with `end`."""

    def __init__(self, end: str, compiler: SchemaCompiler, trials: Trials) -> None:
        self._end = end
        # The parser ends a string at the first closing tag, also one that does not fit its schema yet.
        self._without_end = f"~({ANY_TEXT} {quoted(end.rstrip())} {ANY_TEXT})"
        self._compiler = compiler
        self._trials = trials

    def closed(self, rules: Rules, texts: list[str]) -> str:
        """Match one of the texts and the tag after it."""
        if ANY_TEXT in texts:
            return rules.up_to(ANY_TEXT, self._end)
        return rules.up_to(rules.terminal(" | ".join(texts)), self._end)

    def text(self, rules: Rules, branch: Branch, path: str) -> str:
        """Match a string that fits the branch."""
        demands = []
        for part in branch:
            if (values := listed_values(part)) is not None:
                demands.append(f"({' | '.join(quoted(value) for value in values if isinstance(value, str))})")
            if "minLength" in part or "maxLength" in part:
                most = int(part["maxLength"]) if "maxLength" in part else None
                demands.append(self._of_length(int(part.get("minLength", 0)), most))
            if "pattern" in part:
                search = _search_for(part["pattern"])
                if problem := self._trials.problem(f"start: {search}"):
                    self._compiler.pass_over("pattern", part["pattern"], path, summary(problem))
                else:
                    demands.append(search)
            if "format" in part:
                self._compiler.pass_over("format", part["format"], path, NOT_JSON)
        if not demands:
            return ANY_TEXT
        counts = [int(part.get(keyword, 0)) for part in branch for keyword in ("minLength", "maxLength")]
        counts += [int(count) for part in branch for count in _COUNT.findall(part.get("pattern", ""))]
        if max(counts) <= _MAX_COUNT:
            demands.append(self._without_end)
        return rules.terminal(" & ".join(demands))

    def _of_length(self, least: int, most: int | None) -> str:
        """Match a string of this many characters. A long one at least does not have the closing tag at its start."""
        if least == 0 or max(least, most or 0) <= _MAX_COUNT or (most is not None and most < least):
            return _characters(least, most)
        start = f"({_characters(_MAX_COUNT, _MAX_COUNT)} & {self._without_end})"
        long = f"{start} {_characters(max(least - _MAX_COUNT, 0), most and most - _MAX_COUNT)}"
        if least > _MAX_COUNT:
            return f"({long})"
        return f"(({_characters(least, _MAX_COUNT)} & {self._without_end}) | {long})"


def _characters(least: int, most: int | None) -> str:
    return f"/(?s:.{{{least},{'' if most is None else most}}})/"


def _search_for(pattern: str) -> str:
    """Match a text in which a JSON schema's pattern is found."""
    before = after = "(?s:.*)"
    if pattern.startswith("^"):
        before, pattern = "", pattern[1:]
    if _ENDS_WITH_ANCHOR.search(pattern):
        after, pattern = "", pattern[:-1]
    return f"/{before}(?:{regex_to_lark(pattern, 'dw')}){after}/"
