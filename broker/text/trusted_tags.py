"""Lets chosen tags in a message's text become control tokens, while all the others stay text.

Every control token in a message is quoted, to keep it as text. So a trusted tag is broken by a secret word, which is
taken out again once the others have been quoted.
"""

import secrets

from shardctl.broker.text.chat_messages import ChatMessage
from shardctl.broker.text.tool_call_formats import TAG


class TrustedTags:
    """The trusted tags of one chat."""

    def __init__(self, control_tokens: list[str]) -> None:
        self._control_tokens = control_tokens
        self._secret = secrets.token_hex(8)

    def trust(self, text: str) -> str:
        """Return the text as it must stand in a message's content for its tags to become control tokens."""
        for tag in set(TAG.findall(text)):
            if tag in self._control_tokens:
                text = text.replace(tag, tag[0] + self._secret + tag[1:])
        return text

    def mend(self, message: ChatMessage) -> ChatMessage:
        return message | {"content": message["content"].replace(self._secret, "")}
