"""Holds an answer to a JSON schema or to tool calls, by telling the sampler which tokens may come next."""

import json
from collections.abc import Callable

from llguidance import LLMatcher, LLTokenizer

from shardctl.broker.text.argument_order import any_order_rules, can_reorder
from shardctl.broker.text.grammar_trial_process import LIMITS
from shardctl.broker.text.grammar_trials import Trials
from shardctl.broker.text.output_parser import END_THINK, THINK, ThinkingState
from shardctl.broker.text.schemas import SchemaCompiler, summary
from shardctl.broker.text.tool_call_formats import ToolCallFormat
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.answer_format import AnswerFormat, Tool

# What may come before the answer proper.
_THOUGHT: dict[ThinkingState, str] = {
    "never": "",
    "maybe": "(think thought_end SPACE?)?",
    "begun": "thought_end SPACE?",
}


class Grammar:
    """One answer's position in a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def advance(self, tokens: list[int]) -> bytes:
        """Take these tokens, and return a bit for each token that may follow."""
        self._matcher.consume_tokens(tokens)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise InvalidRequestError(f"The schema cannot be followed further: {summary(self._matcher.get_error())}")
        return mask


class GrammarWriter:
    """Builds grammars for one model, in llguidance's dialect of Lark."""

    def __init__(
        self,
        tokenizer: LLTokenizer,
        token_of: Callable[[str], int | None],
        format: ToolCallFormat,
        adds_first_space: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._token_of = token_of  # the id of the token with exactly this text, if there is one
        self._format = format
        self._adds_first_space = adds_first_space  # the tokenizer spells a text's first word with a space

    def grammar(self, answer_format: AnswerFormat, thinking: ThinkingState) -> Grammar:
        trials = Trials()
        grammar = self._source(answer_format, thinking, trials, any_order=True)
        if trials.problem(grammar):  # arguments in the schema's order can make for a smaller grammar
            grammar = self._source(answer_format, thinking, trials, any_order=False)
        if problem := trials.problem(grammar):
            raise InvalidRequestError(f"The schemas cannot be enforced: {summary(problem)}")
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        if matcher.is_error():
            raise InvalidRequestError(f"The schemas cannot be enforced: {summary(matcher.get_error())}")
        return Grammar(matcher)

    def _source(self, answer_format: AnswerFormat, thinking: ThinkingState, trials: Trials, any_order: bool) -> str:
        space = '" "?' if self._adds_first_space and not answer_format.continues else ""
        rules = [f"start: {space} {_THOUGHT[thinking]} answer", r"TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]
        if thinking != "never":
            rules += self._up_to("think", "SPACE?", THINK)
            rules += self._up_to("thought_end", "TEXT", END_THINK)
        alternatives = []
        if answer_format.tool_choice != "required":
            if answer_format.json_schema is not None:
                alternatives.append("json")
                compiler = SchemaCompiler(trials, "json_schema", is_lenient=False)
                rules.append(f"json: {compiler.rule(compiler.enforceable(answer_format.json_schema))}")
            elif self._format.marker:
                alternatives.append("TEXT")
            else:
                alternatives.append(r"/[^{\s](?s:.*)/")  # without a marker, a brace at the start begins a call
        if answer_format.callable_tools:
            alternatives.append("calls")
            rules += self._call_rules(answer_format, trials, any_order)
        rules.append(f"answer: {' | '.join(alternatives)}")
        return "\n".join(dict.fromkeys(rules))  # tools share rules

    def _call_rules(self, answer_format: AnswerFormat, trials: Trials, any_order: bool) -> list[str]:
        """Define `call` as a call of any one tool, and `calls` as all the calls of an answer."""
        format = self._format
        tools = {f"call_{index}": tool for index, tool in enumerate(answer_format.callable_tools)}
        rules = []
        for rule, tool in tools.items():
            rules.append(f'{rule}: {json.dumps(format.head(tool.name))} {rule}_arguments "}}"')
            rules += self._argument_rules(f"{rule}_arguments", tool, trials, any_order)
        rules.append(f"call: {' | '.join(tools)}")
        if not format.marker:
            tag = self._control_token("<|python_tag|>")
            rules.append(f"calls: {tag}? call" if tag else "calls: call")
            return rules
        may_speak_first = answer_format.tool_choice == "auto" and answer_format.json_schema is None
        may_call_again = answer_format.parallel_tool_calls and not answer_format.only_tool
        more = f"({self._literal(format.between)} call)*" if may_call_again else ""
        rules += self._up_to("opening", "TEXT" if may_speak_first else "", format.marker)
        space = '" "?' if format.allows_space else ""
        rules.append(f"calls: opening {space} {self._literal(format.before)} call {more} {self._literal(format.after)}")
        return rules

    def _argument_rules(self, name: str, tool: Tool, trials: Trials, any_order: bool) -> list[str]:
        """Define `name` as a tool's arguments. Only a strict tool is refused for a keyword that cannot be enforced."""
        schema = (tool.parameters or {"properties": {}}) | {"type": "object"}
        if "properties" in schema:
            schema.setdefault("additionalProperties", False)
        compiler = SchemaCompiler(trials, f"The schema of the tool {tool.name}", is_lenient=not tool.strict)
        schema = compiler.enforceable(schema)
        if any_order and can_reorder(schema):
            rules = any_order_rules(name, schema, compiler.rule)
            # This fails for a property that no value fits, which the whole object simply leaves out.
            if not trials.problem("\n".join([f"start: {name}", *rules])):
                return rules
        return [f"{name}: {compiler.rule(schema)}"]

    def _up_to(self, name: str, lead: str, marker: str) -> list[str]:
        """Define `name` as `lead` and then the marker, written as text or as a control token, which no text matches."""
        alternatives = [f"{name}_as_text"]
        if token := self._control_token(marker):
            alternatives.append(f"{lead} {token}")
        return [f"{name}_as_text[lazy]: {lead} {json.dumps(marker)}", f"{name}: {' | '.join(alternatives)}"]

    def _literal(self, text: str) -> str:
        """Match exactly this text, each line of which may be a control token."""
        lines = []
        for line in text.split("\n"):
            if token := self._control_token(line):
                lines.append(token)
            else:
                lines.append(json.dumps(line) if line else "")
        return ' "\\n" '.join(lines)

    def _control_token(self, text: str) -> str | None:
        """Match the control token with this text, if the model has one."""
        token = self._token_of(text)
        if token is None or not self._tokenizer.is_special_token(token):
            return None
        return f"<[{token}]>"
