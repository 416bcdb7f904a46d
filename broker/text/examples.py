"""Turns a chat into examples to train on: the ids that serving would prompt with, and those that it should generate."""

from typing import Any

from shardctl.broker.core.serving.prefix_cache import common_length
from shardctl.broker.text.chat_messages import ChatMessage, with_thinking_apart
from shardctl.broker.text.tokenizer import Tokenizer
from shardctl.shared.errors import ContextLengthError, InvalidRequestError
from shardctl.shared.protocol.answer_format import AnswerFormat
from shardctl.shared.protocol.training import Example

# Each answer is tokenized with all that comes before it. This bounds the answers times the tokens of their chat.
_MAX_WORK_TOKENS = 2**21
_QUESTION = {"role": "user", "content": "?"}


def answers_that_count(given: list[dict[str, Any]], messages: list[ChatMessage]) -> list[int]:
    """The places in `messages`, the normal form of `given`, of the assistant's turns without a `weight` of 0."""
    weights = [message.get("weight") for message in given if message["role"] == "assistant"]
    if any(weight not in (None, 0, 1) for weight in weights):
        raise InvalidRequestError("The `weight` of a message must be 0 or 1.")
    places = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    # A greeting that opens the chat has no prompt.
    return [at for at, weight in zip(places, weights, strict=True) if weight != 0 and at > 0]


class ExampleReader:
    """Makes the examples for one model."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def of_completion(self, prompt: str, completion: str) -> Example:
        """For a text that is continued as it is, without the chat template."""
        prompt_ids = self._tokenizer.encode(prompt)
        answer = self._continuation(prompt_ids, self._tokenizer.encode(prompt + completion))
        if answer is None:
            answer = self._encode_within_text(completion)
        if not self._tokenizer.end_tokens.intersection(answer[-1:]):
            answer += self._end_of_text()
        tokens = (*prompt_ids, *answer)
        return Example(tokens, ((len(prompt_ids), len(tokens)),))

    def of_chat(
        self, messages: list[ChatMessage], answers: list[int], answer_format: AnswerFormat, chat_tokens: int
    ) -> list[Example]:
        """An answer joins the example before it, unless the template has rewritten what that one holds."""
        if not answers:
            raise InvalidRequestError("There is nothing to learn: no message is an answer of the assistant's.")
        if len(answers) * chat_tokens > _MAX_WORK_TOKENS:
            raise ContextLengthError(
                f"{len(answers):,} answers in {chat_tokens:,} tokens are too many. Split the chat."
            )
        examples: list[Example] = []
        for at in answers:
            self._check_answer(messages[at])
            prompt = self._tokenizer.encode_chat(messages[:at], answer_format)
            tokens = (*prompt, *self._answer(prompt, messages[: at + 1], answer_format))
            spans: tuple[tuple[int, int], ...] = ((len(prompt), len(tokens)),)
            if examples and examples[-1].tokens == tuple(prompt[: len(examples[-1].tokens)]):
                spans = examples.pop().answers + spans
            examples.append(Example(tokens, spans))
        return examples

    def _check_answer(self, message: ChatMessage) -> None:
        calls = message.get("tool_calls", ())
        if not (calls or message["content"].strip()):
            raise InvalidRequestError("An answer of the assistant's is empty.")
        if len(calls) > 1 and self._tokenizer.call_format.between is None:
            raise InvalidRequestError("This model makes one tool call in a turn. Give each call a message of its own.")

    def _answer(self, prompt: list[int], chat: list[ChatMessage], answer_format: AnswerFormat) -> list[int]:
        """What follows the prompt for the chat's last message, up to and with the token that ends the turn."""
        whole = self._tokenizer.template.encode(chat, answer_format, opens_answer=False)
        end_of_turn: list[int] = []
        if self._first_end(whole[common_length(prompt, whole) :]) is None:
            whole, end_of_turn = self._without_next_turn(prompt, whole, chat, answer_format)
        answer = self._continuation(prompt, whole)
        if answer is None:
            answer = self._after_other_opening(prompt, whole, chat, answer_format)
        end = self._first_end(answer)
        return answer + end_of_turn if end is None else answer[: end + 1]

    def _continuation(self, prompt: list[int], whole: list[int]) -> list[int] | None:
        """The ids for the rest of `whole`, if its text begins with the prompt's. A token may lie across the seam."""
        shared = common_length(prompt, whole)
        if shared == len(prompt):
            return whole[shared:]
        unmatched = self._spell(prompt[shared:])
        for end in range(shared + 1, len(whole) + 1):
            spelling = self._spell(whole[shared:end])
            if not spelling.startswith(unmatched[: len(spelling)]):
                return None
            if len(spelling) >= len(unmatched) and _is_whole_text(spelling[len(unmatched) :]):
                return self._encode_within_text(spelling[len(unmatched) :].decode()) + whole[end:]
        return None

    def _after_other_opening(
        self, prompt: list[int], whole: list[int], chat: list[ChatMessage], answer_format: AnswerFormat
    ) -> list[int]:
        """For a template that writes something else before a finished answer than before a new one."""
        shared = common_length(prompt, whole)
        earlier_turns = self._tokenizer.template.encode(chat[:-1], answer_format, opens_answer=False)
        opening = prompt[common_length(prompt, earlier_turns) :]  # the generation prompt
        format = self._tokenizer.thinking_format
        unmatched = self._spell(prompt[shared:]).decode(errors="replace").strip()
        is_only_a_thought = format is not None and unmatched.startswith(format.start.strip())
        if shared < len(prompt) - len(opening) and not is_only_a_thought:
            return _after_last(opening, whole)
        answer = whole[shared:]
        if not (format and unmatched.endswith(format.start.strip())):
            return answer
        if format.end.encode() in self._spell(answer):  # an empty thought, of which only the end is written
            return answer
        thought = with_thinking_apart(chat[-1], format).get("reasoning_content", "")
        return self._encode_within_text(f"{thought}\n{format.end}\n\n") + answer

    def _without_next_turn(
        self, prompt: list[int], whole: list[int], chat: list[ChatMessage], answer_format: AnswerFormat
    ) -> tuple[list[int], list[int]]:
        """For a template that ends no turn. Return the chat up to the end of its answer, and the token to stop with."""
        reply = _QUESTION
        if calls := chat[-1].get("tool_calls"):
            reply = {"role": "tool", "content": "?", "tool_call_id": calls[0]["id"]}
        followed = self._tokenizer.encode_chat([*chat, reply], answer_format)
        if whole == self._tokenizer.encode_chat(chat, answer_format):  # it opens another answer, asked or not
            whole = whole[: len(whole) - self._generation_prompt_length(answer_format)]
        while len(whole) > len(prompt) and self._spell(whole[-1:]).isspace():
            whole = whole[:-1]
        later = followed[common_length(prompt, followed) :]
        end = self._first_end(later)  # the tag that opens the next turn may be one
        return whole, self._end_of_text() if end is None else [later[end]]

    def _generation_prompt_length(self, answer_format: AnswerFormat) -> int:
        """With what stands between it and a message's text: all that two chats with other texts end alike in."""
        one, other = (self._tokenizer.encode_chat([_QUESTION | {"content": text}], answer_format) for text in "ab")
        return common_length(one[::-1], other[::-1])

    def _encode_within_text(self, text: str) -> list[int]:
        """Tokenize without the space that SentencePiece puts before a text's first word."""
        if not self._tokenizer.adds_first_space:
            return self._tokenizer.encode(text, add_special_tokens=False)
        line_break = self._tokenizer.encode("\n", add_special_tokens=False)
        ids = self._tokenizer.encode(f"\n{text}", add_special_tokens=False)
        return ids[common_length(line_break, ids) :]

    def _first_end(self, tokens: list[int]) -> int | None:
        return next((at for at, token in enumerate(tokens) if token in self._tokenizer.end_tokens), None)

    def _end_of_text(self) -> list[int]:
        eos = self._tokenizer.eos_token
        return sorted(self._tokenizer.end_tokens)[:1] if eos is None else [eos]

    def _spell(self, tokens: list[int]) -> bytes:
        return b"".join(map(self._tokenizer.spelling_of, tokens))


def _after_last(opening: list[int], whole: list[int]) -> list[int]:
    for start in reversed(range(len(whole) - len(opening))) if opening else ():
        if whole[start : start + len(opening)] == opening:
            return whole[start + len(opening) :]
    raise InvalidRequestError(
        "The chat template writes the earlier turns differently once an answer follows them, so that answer cannot be "
        "told apart. See that the user and the assistant speak in turn."
    )


def _is_whole_text(spelling: bytes) -> bool:
    """Whether it ends with a whole character."""
    return spelling.decode(errors="ignore").encode() == spelling
