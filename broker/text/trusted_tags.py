"""Lets chosen tags in a message's text become control tokens, while all the others stay text.

transformers keeps every control token in a message as text. So a trusted tag is broken by a secret word, which hides
it from transformers, and a prelude to the chat template takes that word out again.
"""

import secrets
from typing import Any

from shardctl.broker.text.tool_call_formats import TAG

# A template cannot append to a list, only copy it, so it goes through the messages in batches.
_PRELUDE = """
{%- set mended = namespace(messages=[]) %}
{%- for batch in messages | batch(256) %}
    {%- set mended.batch = [] %}
    {%- for message in batch %}
        {%- set mended.batch = mended.batch + [dict(message, content=message.content | replace(tag_secret, ""))] %}
    {%- endfor %}
    {%- set mended.messages = mended.messages + mended.batch %}
{%- endfor %}
{%- set messages = mended.messages %}
"""


class TrustedTags:
    """The trusted tags of one chat."""

    def __init__(self, control_tokens: list[str]) -> None:
        self._control_tokens = control_tokens
        self._secret = secrets.token_hex(8)
        self._is_used = False

    def trust(self, text: str) -> str:
        """Return the text as it must stand in a message's content for its tags to become control tokens."""
        for tag in set(TAG.findall(text)):
            if tag in self._control_tokens:
                text = text.replace(tag, tag[0] + self._secret + tag[1:])
                self._is_used = True
        return text

    def template_options(self, template: str) -> dict[str, Any]:
        """Return what `apply_chat_template` needs to mend the tags."""
        return {"chat_template": _PRELUDE + template, "tag_secret": self._secret} if self._is_used else {}
