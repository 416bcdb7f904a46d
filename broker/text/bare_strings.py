"""The grammar of a string that is written without JSON's quotes and escapes, up to a closing tag."""

import re

from llguidance import regex_to_lark

from shardctl.broker.text.argument_types import Branch, listed_values
from shardctl.broker.text.grammar_trials import Trials
from shardctl.broker.text.rules import ANY_TEXT, Rules, quoted
from shardctl.broker.text.schemas import SchemaCompiler, summary

NOT_JSON = "this model does not write arguments as JSON"
_ENDS_WITH_ANCHOR = re.compile(r"(?<!\\)(\\\\)*\$\Z")


class BareStrings:
    """Writes the rules for the strings of one tool, which end with `end`."""

    def __init__(self, end: str, compiler: SchemaCompiler, trials: Trials) -> None:
        self._end = end
        self._compiler = compiler
        self._trials = trials

    def closed(self, rules: Rules, texts: list[str]) -> str:
        """Match one of the texts and the tag after it. The parser ends the string at the first such tag."""
        if ANY_TEXT in texts:
            return rules.up_to(ANY_TEXT, self._end)
        without_end = f"~({ANY_TEXT} {quoted(self._end.rstrip())} {ANY_TEXT})"
        return rules.up_to(rules.terminal(f"({' | '.join(texts)}) & {without_end}"), self._end)

    def text(self, rules: Rules, branch: Branch, path: str) -> str:
        """Match a string that fits the branch."""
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
                self._compiler.pass_over("format", part["format"], path, NOT_JSON)
        return rules.terminal(" & ".join(demands)) if demands else ANY_TEXT


def _search_for(pattern: str) -> str:
    """Match a text in which a JSON schema's pattern is found."""
    before = after = "(?s:.*)"
    if pattern.startswith("^"):
        before, pattern = "", pattern[1:]
    if _ENDS_WITH_ANCHOR.search(pattern):
        after, pattern = "", pattern[:-1]
    return f"/{before}(?:{regex_to_lark(pattern, 'dw')}){after}/"
