"""The Responses API's kinds of tool, as the plain functions that a model is offered."""

from msgspec import Struct

from shardctl.client.gateway.completion import parse_arguments
from shardctl.client.gateway.handlers import Json
from shardctl.client.replies import ToolCall
from shardctl.shared.errors import InvalidRequestError

# A custom tool takes free text, which the model writes as a function's only argument.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class _DeclaredTool(Struct, frozen=True):
    """A tool as the client knows it."""

    name: str
    namespace: str | None
    is_custom: bool


class Toolset:
    """One request's tools: the functions to offer, and the way back from a call to the tool that it means."""

    def __init__(self, tools: list[Json]) -> None:
        self.functions: list[Json] = []
        self.ignored_fields: list[str] = []
        self._declared: dict[str, _DeclaredTool] = {}  # by the function's name
        for tool in tools:
            if tool.get("type") != "namespace":
                self._add(tool, None)
                continue
            members = tool.get("tools")
            if not isinstance(members, list) or not all(isinstance(member, dict) for member in members):
                raise InvalidRequestError("A namespace in tools needs a list of tools.")
            for member in members:
                self._add(member, _name_of(tool))

    def is_custom(self, name: str) -> bool:
        return self._declared[name].is_custom

    def call_item(self, call: ToolCall) -> Json:
        """Write a call as an output item. A custom tool's input is empty until the call is whole."""
        tool = self._declared[call.name]
        item: Json = {"call_id": call.id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.is_custom:
            return item | {"type": "custom_tool_call", "input": (parse_arguments(call) or {}).get("input", "")}
        return item | {"type": "function_call", "arguments": call.arguments}

    def _add(self, tool: Json, namespace: str | None) -> None:
        kind = tool.get("type") or "function"
        if kind not in ("function", "custom"):  # a built-in tool, such as a web search, which nothing here can run
            self.ignored_fields.append(f"tools.{kind}")
            return
        if isinstance(tool.get("function"), dict):  # Chat Completions' form
            tool = tool["function"]
        name = _name_of(tool)
        offered_name = _qualified(name, namespace)
        function = tool | {"type": "function", "name": offered_name}
        if kind == "custom":
            function |= {"description": _custom_description(tool), "parameters": _CUSTOM_PARAMETERS}
        self.functions.append(function)
        self._declared[offered_name] = _DeclaredTool(name, namespace, is_custom=kind == "custom")


def function_name(reference: Json) -> object:
    """Return the name by which the model knows the tool that a call or a `tool_choice` names."""
    name, namespace = reference.get("name"), reference.get("namespace")
    return _qualified(name, namespace) if isinstance(name, str) else name


def past_call(item: Json) -> Json:
    """Convert a call among the input items to one of a chat message."""
    if item["type"] == "custom_tool_call":
        arguments: object = {"input": item.get("input")}
    else:
        arguments = item.get("arguments")
    return {"id": item.get("call_id"), "function": {"name": function_name(item), "arguments": arguments}}


def _qualified(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def _name_of(tool: Json) -> str:
    name = tool.get("name")
    if not isinstance(name, str):
        raise InvalidRequestError("Each function, custom tool and namespace in tools needs a name.")
    return name


def _custom_description(tool: Json) -> str:
    description = str(tool.get("description") or "")
    match tool.get("format"):
        case {"type": "grammar", "definition": str() as grammar}:
            return f"{description}\n\nThe input must follow this grammar:\n{grammar}".lstrip()
    return description
