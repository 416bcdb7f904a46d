"""The form that an answer is to take: thinking, tool calls, JSON, or the middle of a text."""

import re
from typing import Any, Literal

from msgspec import Struct, json

from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.schema_limits import MAX_SCHEMA_BYTES, check_depth

MAX_TOOLS = 512

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


class Tool(Struct, frozen=True):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool | None = None  # refuse a schema that cannot be enforced in full


class AnswerFormat(Struct, frozen=True, omit_defaults=True):
    """What an answer may or must hold. It is sent again on resuming, when the prompt is only token ids."""

    is_chat: bool = False  # the prompt was a list of messages
    continues: bool = False  # the answer goes on with the last message
    thinking: bool | None = None  # None leaves it to the chat template
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    only_tool: str | None = None  # the one tool that may be called
    parallel_tool_calls: bool = True
    json_schema: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None  # more variables for the chat template
    suffix: str = ""  # the text after the answer, which fills in the middle

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        if self.tool_choice == "none":
            return ()
        return tuple(tool for tool in self.tools if self.only_tool in (None, tool.name))

    def check(self) -> None:
        names = [tool.name for tool in self.tools]
        if len(names) > MAX_TOOLS or len(set(names)) < len(names):
            raise InvalidRequestError(f"There may be up to {MAX_TOOLS} tools, each with a name of its own.")
        for name in names:
            if not _TOOL_NAME.fullmatch(name):
                raise InvalidRequestError(f"The tool name {name!r:.80} must be 1 to 128 letters, digits or _ . : / -")
        if names and not self.is_chat:
            raise InvalidRequestError("tools need a prompt that is a list of messages.")
        if self.suffix and self.is_chat:
            raise InvalidRequestError("suffix needs a prompt that is text.")
        if self.tool_choice == "required" and not self.callable_tools:
            wanted = f"the tool {self.only_tool!r:.80}" if self.only_tool else "a tool"
            raise InvalidRequestError(f"tool_choice asks for {wanted}, but tools does not have it.")
        if self.continues and (self.json_schema is not None or self.tool_choice == "required"):
            raise InvalidRequestError(
                "An answer that has been begun in the last message cannot have a schema or a required tool call."
            )
        self._check_schemas()

    def _check_schemas(self) -> None:
        try:
            size = len(json.encode([self.tools, self.json_schema]))
        except RecursionError:
            raise InvalidRequestError("A schema is nested too deeply, or holds itself.") from None
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"A tool or json_schema is not JSON: {error}.") from None
        if size > MAX_SCHEMA_BYTES:
            raise InvalidRequestError(
                f"The tools and json_schema are {size:,} bytes of JSON. The limit is {MAX_SCHEMA_BYTES:,}."
            )
        check_depth(self.json_schema or {}, "json_schema")
        for tool in self.tools:
            check_depth(tool.parameters or {}, f"The schema of the tool {tool.name}")


PLAIN = AnswerFormat()


class ToolCallDelta(Struct, frozen=True, omit_defaults=True):
    """The next piece of one tool call."""

    index: int  # which of the answer's calls
    name: str | None = None  # only in a call's first piece
    arguments: str = ""  # more of their JSON text
