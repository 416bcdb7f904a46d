"""Where later prompts are likely to part from a chat's. State that cannot be cut needs a snapshot there."""

from collections.abc import Callable

from shardctl.broker.core.interfaces import Boundaries
from shardctl.broker.core.serving.prefix_cache import common_length
from shardctl.broker.text.chat_messages import ChatMessage
from shardctl.shared.protocol.answer_format import AnswerFormat

EncodeChat = Callable[[list[ChatMessage], AnswerFormat], list[int]]

_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": "!"}


def chat_boundaries(
    encode_chat: EncodeChat, prompt: list[int], messages: list[ChatMessage], answer_format: AnswerFormat
) -> Boundaries:
    """Find them by giving the template made-up chats. `messages` may be empty if they are not known."""
    stable = len(prompt) - max(_rewritten_tokens(encode_chat, answer_format), 1)
    roles = [message["role"] for message in messages]
    lasting = []
    if roles[-1:] == ["user"] and "assistant" not in roles:
        # The system prompt and the tools. Later turns inherit this snapshot, and need not tokenize them twice.
        other_question = encode_chat([*messages[:-1], _QUESTION], answer_format)
        lasting.append(min(common_length(prompt, other_question), stable))
    if roles[-1:] == ["user"] and answer_format.tools:
        # The next question makes many templates drop the thinking of every call since this one.
        lasting.append(stable)
    return Boundaries(stable, tuple(lasting))


def _rewritten_tokens(encode_chat: EncodeChat, answer_format: AnswerFormat) -> int:
    """How many tokens at the end of a prompt the template writes differently once the answer is a past turn.

    They are in the generation prompt, which the messages and the tools do not change, so a short chat shows them.
    """
    short_format = AnswerFormat(
        is_chat=True, thinking=answer_format.thinking, chat_template_kwargs=answer_format.chat_template_kwargs
    )
    first_turn = encode_chat([_QUESTION], short_format)
    second_turn = encode_chat([_QUESTION, _ANSWER, _QUESTION], short_format)
    return len(first_turn) - common_length(first_turn, second_turn)
