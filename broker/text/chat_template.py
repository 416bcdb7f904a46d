"""Turns a chat into token ids with a checkpoint's template, and makes up for what that template cannot show."""

import inspect
import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from functools import cache
from typing import Any, TypeVar

from shardctl.broker.text.chat_messages import (
    ChatMessage,
    nested_keys,
    stricter_chats,
    with_system_in_last_user_turn,
    with_thinking_apart,
    with_thinking_tags,
    with_thinking_under,
)
from shardctl.broker.text.picture_parts import SpeltPictures, count_marks, with_pictures, with_text_as_part
from shardctl.broker.text.thinking_formats import thinking_format
from shardctl.broker.text.tool_call_formats import call_format
from shardctl.broker.text.tools_in_messages import for_template
from shardctl.broker.text.trusted_tags import TrustedTags
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.answer_format import AnswerFormat

_Value = TypeVar("_Value")


class ChatTemplate:
    """The template of one of transformers' tokenizers. It is safe to use from several threads."""

    def __init__(self, model_name: str, tokenizer: Any, lock: threading.Lock) -> None:
        """`lock` guards the tokenizer's backend."""
        self._name = model_name
        self._tokenizer = tokenizer
        self._lock = lock
        templates = tokenizer.chat_template
        self.source = "\n".join(templates.values()) if isinstance(templates, dict) else str(templates)
        self.call_format = call_format(self.source)
        self.thinking_format = thinking_format(self.source)
        self.control_tokens: list[str] = []
        listed = tokenizer.chat_control_tokens or ()
        self.add_control_tokens(
            added.content
            for added in tokenizer.added_tokens_decoder.values()
            if added.special or added.content in listed or added.content in self.source
        )
        self._drops_system_prompt = cache(self._probe_system_prompt)
        self._wants_parts = cache(self._probe_parts)
        self._shows_pictures = cache(self._probe_pictures)

    def add_control_tokens(self, tokens: Iterable[str]) -> None:
        """Keep these as text too, wherever a chat spells them. Only added tokens can be."""
        added = {added.content for added in self._tokenizer.added_tokens_decoder.values() if added.content.strip()}
        self.control_tokens = sorted(added.intersection([*self.control_tokens, *tokens]))
        longest_first = sorted(self.control_tokens, key=len, reverse=True)
        self._control_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def encode(
        self,
        messages: list[ChatMessage],
        answer_format: AnswerFormat,
        pictures: SpeltPictures | None = None,
        opens_answer: bool = True,
    ) -> list[int]:
        """Apply it and tokenize. A control token written inside a message or a tool stays text.

        Without `opens_answer` there is no generation prompt, and the chat ends with its last turn.
        """
        tags = TrustedTags(self.control_tokens)
        messages, tools = for_template(messages, answer_format.tools, self.call_format, tags.trust)
        messages = self._with_past_thinking(messages, answer_format.continues, tags)
        self._check_keys([messages, tools], "a tool's schema or arguments")
        self._check_template_kwargs(answer_format.chat_template_kwargs or {})
        if messages[0]["role"] == "system" and self._drops_system_prompt(messages[-1]["role"] == "user"):
            messages = with_system_in_last_user_turn(messages)
        if pictures:
            pictures = pictures._replace(spellings=pictures.spellings[: count_marks(messages)])
        try:
            return self._apply_template(messages, tools, answer_format, tags, pictures, opens_answer)
        except Exception as error:  # a template may raise anything
            for rewritten in stricter_chats(messages, shows_system=not self._drops_system_prompt(False)):
                with suppress(Exception):
                    return self._apply_template(rewritten, tools, answer_format, tags, pictures, opens_answer)
            raise InvalidRequestError(f"The chat template of {self._name} rejects these messages: {error}") from None

    def _check_keys(self, value: object, where: str) -> None:
        """Refuse control tokens in keys, since transformers keeps them as text only in values."""
        for key in set(nested_keys(value)):
            if control := next((token for token in self.control_tokens if token in key), None):
                raise InvalidRequestError(f"A key in {where} holds the control token {control}.")

    def _check_template_kwargs(self, given: dict[str, Any]) -> None:
        """Refuse names that transformers would take as its own options, such as another template to run."""
        options = inspect.signature(self._tokenizer.apply_chat_template).parameters
        reserved = {*options, *self._tokenizer.special_tokens_map, "self", "messages", "conversations"}
        if taken := sorted(reserved & given.keys()):
            raise InvalidRequestError(f"chat_template_kwargs cannot set {taken[0]}.")
        self._check_keys(given, "chat_template_kwargs")

    def _with_past_thinking(self, messages: list[ChatMessage], continues: bool, tags: TrustedTags) -> list[ChatMessage]:
        format = self.thinking_format
        if not format:
            return messages
        messages = [with_thinking_under(format.key, message) for message in messages]
        if not continues:
            return [with_thinking_tags(message, format, tags.trust) for message in messages]
        # transformers looks for the text of an unfinished answer in the prompt, and would miss one with trusted tags.
        *past, last = messages
        if "reasoning_content" in self.source:
            last = with_thinking_apart(last, format)
        return [*(with_thinking_tags(message, format, tags.trust) for message in past), last]

    def _apply_template(
        self,
        messages: list[ChatMessage],
        tools: Any,
        answer_format: AnswerFormat,
        tags: TrustedTags,
        pictures: SpeltPictures | None,
        opens_answer: bool,
    ) -> list[int]:
        # Without a date, Llama 3.1's template gives one in 2024. A resumed request sends ids, so its date stays.
        template_kwargs: dict[str, Any] = {"date_string": date.today().strftime("%d %b %Y")}
        template_kwargs |= answer_format.chat_template_kwargs or {}
        if answer_format.thinking is not None:
            template_kwargs["enable_thinking"] = answer_format.thinking
        if self.thinking_format and isinstance(is_on := template_kwargs.get("enable_thinking"), bool):
            template_kwargs = self.thinking_format.switches(is_on) | template_kwargs
        messages = [tags.mend(message) for message in self._quoted(messages)]
        if pictures:
            are_shown = self._shows_pictures(pictures.tokens.placeholder)
            messages = [with_pictures(message, pictures.tokens, are_shown) for message in messages]
        text = self._render(
            self._in_wanted_shape(messages),
            tools=self._quoted(tools),
            add_generation_prompt=opens_answer and not answer_format.continues,
            continue_final_message=answer_format.continues,
            **self._quoted(template_kwargs),
        )
        if pictures:
            text = pictures.expand(text, quoted=self._quoted(pictures.tokens.placeholder))
        with self._lock:
            ids: list[int] = self._tokenizer(text, add_special_tokens=False, sanitize_control_tokens=True).input_ids
        return ids

    def _quoted(self, value: _Value) -> _Value:
        """Mark the control tokens in every string, so that `sanitize_control_tokens` keeps them as text."""
        from transformers.utils.chat_template_utils import mark_control_tokens  # the tokenizer has imported it

        quoted: _Value = mark_control_tokens(value, self._control_pattern)
        return quoted

    def _in_wanted_shape(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        return [with_text_as_part(message) for message in messages] if self._wants_parts() else messages

    def _render(self, messages: list[ChatMessage], **options: Any) -> str:
        text: str = self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        return text

    def _shows(self, text: str, chat: list[ChatMessage]) -> bool | None:
        """None if the template refuses the chat."""
        try:
            return text in self._render(chat)
        except Exception:  # a template may raise anything
            return None

    def _probe_system_prompt(self, ends_with_user: bool) -> bool:
        """Find whether the template silently drops a system prompt, as Mistral's do unless the user speaks last."""
        roles = ["system", "user"] if ends_with_user else ["system", "user", "assistant"]
        chat = [{"role": role, "content": f"(what the {role} says)"} for role in roles]
        # A template that refuses the role gets the chat with alternating roles.
        return self._shows(chat[0]["content"], self._in_wanted_shape(chat)) is False

    def _probe_parts(self) -> bool:
        """Find whether the template shows a text only if it is a part in a list."""
        message = {"role": "user", "content": "(what the user says)"}
        text = message["content"]
        return not self._shows(text, [message]) and bool(self._shows(text, [with_text_as_part(message)]))

    def _probe_pictures(self, placeholder: str) -> bool:
        return bool(self._shows(placeholder, [{"role": "user", "content": [{"type": "image"}]}]))
