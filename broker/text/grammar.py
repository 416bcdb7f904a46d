"""Holds an answer to a JSON schema or to tool calls, by telling the sampler which tokens may come next."""

import json
from collections.abc import Callable

from llguidance import LLMatcher, LLTokenizer

from shardctl.broker.text.argument_order import MAX_DEPTH, JsonRules
from shardctl.broker.text.grammar_trial_process import LIMITS
from shardctl.broker.text.grammar_trials import Trials
from shardctl.broker.text.quoted_arguments import QuotedRules
from shardctl.broker.text.rules import ANY_TEXT, Rules
from shardctl.broker.text.schemas import SchemaCompiler, summary
from shardctl.broker.text.tagged_arguments import TaggedRules
from shardctl.broker.text.thinking_formats import THINK_TAGS, ThinkingFormat, ThinkingState
from shardctl.broker.text.tool_call_formats import TAG, ArgumentTags, QuoteTag, ToolCallFormat
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.answer_format import AnswerFormat, Tool

_SPACE = r"/[ \n]{1,4}/?"
# How deep into a tool's schema keys may come in any order. Each is tried in turn, since less makes a smaller grammar.
_ANY_ORDER_DEPTHS = (MAX_DEPTH, 1, 0)
# llguidance tokenizes text that must come next, and if that gives a control token, offers it and then rejects it.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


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

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())


class GrammarWriter:
    """Builds grammars for one model, in llguidance's dialect of Lark."""

    def __init__(
        self,
        tokenizer: LLTokenizer,
        token_of: Callable[[str], int | None],
        format: ToolCallFormat,
        adds_first_space: bool = False,
        thinking_format: ThinkingFormat = THINK_TAGS,
    ) -> None:
        self._tokenizer = tokenizer
        self._token_of = token_of  # the id of the token with exactly this text, if there is one
        self._format = format
        self._thinking_format = thinking_format
        self._adds_first_space = adds_first_space  # the tokenizer spells a text's first word with a space

    def grammar(self, answer_format: AnswerFormat, thinking: ThinkingState) -> Grammar:
        trials = Trials()
        for depth in _ANY_ORDER_DEPTHS:
            grammar = self._source(answer_format, thinking, trials, depth)
            if not (problem := trials.problem(grammar)):
                break
        else:
            raise InvalidRequestError(f"The schemas cannot be enforced: {summary(problem)}")
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        if matcher.is_error():
            raise InvalidRequestError(f"The schemas cannot be enforced: {summary(matcher.get_error())}")
        return Grammar(matcher)

    def _source(self, answer_format: AnswerFormat, thinking: ThinkingState, trials: Trials, depth: int) -> str:
        rules = Rules(self._control_token)
        alternatives = []
        if answer_format.tool_choice != "required":
            if answer_format.json_schema is not None:
                compiler = SchemaCompiler(trials, "json_schema", is_lenient=False)
                alternatives.append(rules.rule(compiler.rule(compiler.enforceable(answer_format.json_schema))))
            elif self._format.marker:
                alternatives.append(ANY_TEXT)
            else:
                alternatives.append(r"/[^{\s](?s:.*)/")  # without a marker, a brace at the start begins a call
            alternatives = [self._framed(rules, alternatives[0], answer_format)]
        if answer_format.callable_tools:
            tools = {tool.name: self._arguments(rules, tool, trials, depth) for tool in answer_format.callable_tools}
            call = self._call(rules, tools, self._format.before_name, self._format.after_name)
            alternatives.append(self._calls(rules, call, answer_format))
            if self._format.other_head:
                before_name, after_name = self._format.other_head
                alternatives.append(f"{rules.up_to(_SPACE, before_name)} {self._call(rules, tools, '', after_name)}")
        space = '" "?' if self._adds_first_space and not answer_format.continues else ""
        source = rules.source(f"{space} {self._thought(rules, thinking)} {rules.rule(' | '.join(alternatives))}")
        return _NO_FORCING + source if self._spells_control_token(answer_format) else source

    def _spells_control_token(self, answer_format: AnswerFormat) -> bool:
        schemas = [answer_format.json_schema, *(tool.parameters for tool in answer_format.callable_tools)]
        text = json.dumps(schemas, ensure_ascii=False).replace("\\", "")  # a pattern may escape a token's characters
        return any(self._control_token(tag) is not None for tag in set(TAG.findall(text)))

    def _framed(self, rules: Rules, answer: str, answer_format: AnswerFormat) -> str:
        """Match an answer that is not a call, with or without the tags that the model's format puts around one."""
        format = self._thinking_format
        if format.before_answer and answer_format.is_chat:
            answer = f"({rules.literal(format.before_answer)})? {answer}"
        if format.after_answer and answer_format.is_chat:
            answer = f"{answer} ({rules.literal(format.after_answer)})?"
        return answer

    def _thought(self, rules: Rules, thinking: ThinkingState) -> str:
        """Match what may come before the answer proper."""
        if thinking == "never":
            return ""
        rest = f"{rules.up_to(ANY_TEXT, self._thinking_format.end)} {_SPACE}"
        if thinking == "begun":
            return rest
        return f"({rules.up_to(_SPACE, self._thinking_format.start)} {rest})?"

    def _calls(self, rules: Rules, call: str, answer_format: AnswerFormat) -> str:
        """Match all the calls of an answer. `call` matches a call of any one tool."""
        format = self._format
        if not format.marker:
            token = rules.token(format.optional_token)
            return f"{token}? {call}" if token else call
        may_speak_first = answer_format.tool_choice == "auto" and answer_format.json_schema is None
        may_call_again = answer_format.parallel_tool_calls and not answer_format.only_tool
        opening = rules.up_to(ANY_TEXT if may_speak_first else "", format.marker)
        space = '" "?' if format.allows_space else ""
        more = f"({rules.literal(format.between)} {call})*" if may_call_again and format.between is not None else ""
        return f"{opening} {space} {rules.literal(format.before)} {call} {more} {rules.literal(format.after)}"

    def _call(self, rules: Rules, tools: dict[str, str], before_name: str, after_name: str) -> str:
        """Match a call of any one tool. `tools` has the rule for the arguments of each."""
        end = rules.literal(self._format.after_arguments)
        calls = [
            rules.rule(f"{rules.literal(before_name + name + after_name)} {arguments} {end}")
            for name, arguments in tools.items()
        ]
        return rules.rule(" | ".join(calls))

    def _arguments(self, rules: Rules, tool: Tool, trials: Trials, depth: int) -> str:
        """Match a tool's arguments. Only a strict tool is refused for a keyword that cannot be enforced."""
        schema = (tool.parameters or {"properties": {}}) | {"type": "object"}
        if "properties" in schema:
            schema.setdefault("additionalProperties", False)
        compiler = SchemaCompiler(trials, f"The schema of the tool {tool.name}", is_lenient=not tool.strict)
        schema = compiler.enforceable(schema)
        match self._format.arguments:
            case ArgumentTags() as tags:
                return TaggedRules(tags, compiler, trials, schema).arguments(rules, depth)
            case QuoteTag() as quote:
                return QuotedRules(quote, compiler, trials, schema, rules).arguments()
        for tried_depth in (each for each in _ANY_ORDER_DEPTHS if 0 < each <= depth):
            draft = rules.draft()
            arguments = JsonRules(draft, compiler, schema).value(schema, tried_depth)
            # This fails for a property that no value fits, which the whole object simply leaves out.
            if not trials.problem(draft.source(arguments)):
                rules.keep(draft)
                return arguments
        return rules.rule(compiler.rule(schema))

    def _control_token(self, text: str) -> int | None:
        token = self._token_of(text)
        return token if token is not None and self._tokenizer.is_special_token(token) else None
