"""Holds an answer to a JSON schema or to tool calls, by telling the sampler which tokens may come next."""

import json
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from shardctl.broker.text.output_parser import END_THINK, THINK, ThinkingState
from shardctl.broker.text.tool_call_formats import ToolCallFormat
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.answer_format import AnswerFormat, Tool

# Given a free hand with white space, small models fill their budget with it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)


class Grammar:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def advance(self, tokens: list[int]) -> bytes:
        """Take these tokens, and return a bit for each token that may follow."""
        self._matcher.consume_tokens(tokens)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise InvalidRequestError(
                f"The schema cannot be followed further: {_first_line(self._matcher.get_error())}"
            )
        return mask


class GrammarWriter:
    """Writes llguidance's Lark for one model. `token_of` gives the id of a token with exactly that spelling."""

    def __init__(self, tokenizer: LLTokenizer, token_of: Callable[[str], int | None], format: ToolCallFormat) -> None:
        self._tokenizer = tokenizer
        self._token_of = token_of
        self._format = format

    def grammar(self, form: AnswerFormat, thinking: ThinkingState) -> Grammar:
        thought = {"never": "", "maybe": "(think thought_end SPACE?)?", "begun": "thought_end SPACE?"}[thinking]
        rules = [f"start: {thought} answer", r"TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]
        if thinking != "never":
            rules += [*self._up_to("think", "SPACE?", THINK), *self._up_to("thought_end", "TEXT", END_THINK)]
        answers = []
        if form.tool_choice != "required":
            # Without a marker, a brace at the start is what begins a call.
            free = "TEXT" if self._format.marker else r"/[^{\s](?s:.*)/"
            answers.append(free if form.json_schema is None else "json")
        if "json" in answers:
            rules.append(f"json: {self._json(form.json_schema or {}, 'json_schema')}")
        if form.callable_tools:
            answers.append("calls")
            rules += self._calls(form)
        rules.append(f"answer: {' | '.join(answers)}")
        matcher = LLMatcher(self._tokenizer, "\n".join(rules), log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise InvalidRequestError(f"The schemas cannot be enforced: {_first_line(matcher.get_error())}")
        return Grammar(matcher)

    def _calls(self, form: AnswerFormat) -> list[str]:
        format, tools = self._format, form.callable_tools
        rules = [
            f'call_{i}: {json.dumps(format.head(tool.name))} {self._arguments(tool)} "}}"'
            for i, tool in enumerate(tools)
        ]
        rules.append(f"call: {' | '.join(f'call_{i}' for i in range(len(tools)))}")
        if not format.marker:
            return [*rules, f"calls: {''.join(f'{tag}? ' for tag in self._control('<|python_tag|>'))}call"]
        may_speak_first = form.tool_choice == "auto" and form.json_schema is None
        more = f"({self._literal(format.between)} call)*" if form.parallel_tool_calls and not form.only_tool else ""
        rules += self._up_to("opening", "TEXT" if may_speak_first else "", format.marker)
        return [*rules, f"calls: opening {self._literal(format.before)} call {more} {self._literal(format.after)}"]

    def _arguments(self, tool: Tool) -> str:
        schema = (tool.parameters or {"properties": {}}) | {"type": "object"}
        if "properties" in schema:
            schema.setdefault("additionalProperties", False)
        try:
            return self._json(schema, f"The schema of the tool {tool.name}", is_lenient=not tool.strict)
        except InvalidRequestError:
            if tool.strict:
                raise
            return self._json({"type": "object"}, tool.name)

    def _json(self, schema: dict[str, Any], what: str, is_lenient: bool = False) -> str:
        options = _SPACING | {"lenient": is_lenient, "coerce_one_of": is_lenient}
        try:
            rule = f"%json {json.dumps(schema | {'x-guidance': options}, allow_nan=False)}"
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{what} is not JSON: {error}.") from None
        if problem := LLMatcher.validate_grammar(f"start: {rule}", limits=_LIMITS):
            raise InvalidRequestError(f"{what} cannot be enforced: {_first_line(problem)}")
        return rule

    def _up_to(self, name: str, lead: str, marker: str) -> list[str]:
        """The marker may be a control token, which no text matches, or be spelt out."""
        controls = [f" | {lead} {token}" for token in self._control(marker)]
        return [f"{name}_spelt[lazy]: {lead} {json.dumps(marker)}", f"{name}: {name}_spelt{''.join(controls)}"]

    def _literal(self, text: str) -> str:
        """Each line may be a control token."""
        lines = [self._control(line) or [json.dumps(line)] * bool(line) for line in text.split("\n")]
        return ' "\\n" '.join("".join(line) for line in lines)

    def _control(self, spelling: str) -> list[str]:
        token = self._token_of(spelling)
        return [f"<[{token}]>"] if token is not None and self._tokenizer.is_special_token(token) else []


def _first_line(problem: str) -> str:
    return problem.partition("\n")[0][:300]
