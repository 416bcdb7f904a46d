"""Descriptions of the Python interface, the commands and the HTTP routes of whichever shardctl is installed.

What may gain members is described as a mapping, and what may not as a list.
"""

import dataclasses
import inspect
import json
import typing

import httpx
import typer.main
from prometheus_client.parser import text_string_to_metric_families

import shardctl
from shardctl.cli import app
from tests.compatibility.recordings import field_types
from tests.models import TINY

_SPECIAL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")

JSON_COMMANDS = {
    "status": ["status"],
    "plan": ["plan", TINY],
    "generate": ["generate", "Hi", "--max-tokens", 4, "--seed", 1],
    "models": ["models"],
    "bench": ["bench", "--concurrency", 1, "--prompt-tokens", 4, "--max-tokens", 4, "--repeats", 1],
    "eval": ["eval", "-"],
    "cache list": ["cache", "list"],
    "doctor": ["doctor"],
}

_CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
_OLLAMA = {"stream": False, "options": {"num_predict": 4, "temperature": 0}}
_POSTS = {
    "/v1/chat/completions": _CHAT | {"max_tokens": 4, "temperature": 0, "logprobs": True, "top_logprobs": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 4, "temperature": 0},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16, "temperature": 0},
    "/v1/messages": _CHAT | {"max_tokens": 4, "temperature": 0},
    "/v1/messages/count_tokens": _CHAT,
    "/api/chat": _CHAT | _OLLAMA,
    "/api/generate": {"prompt": "Hi"} | _OLLAMA,
    "/api/show": {},
}
_GETS = (
    *("/v1/models", "/v1/models/{model}", "/api/tags", "/api/ps", "/api/version"),
    *("/", "/health", "/ready", "/status", "/metrics"),
)
ROUTES = {
    **{f"POST {path}": body for path, body in _POSTS.items()},
    **{f"{method} {path}": None for path in _GETS for method in ("GET", "HEAD")},
    "GET /web/icon.svg": None,
}


def describe_exports():
    return {name: _describe_export(getattr(shardctl, name)) for name in shardctl.__all__}


def describe_attributes(instance):
    return {name: type(value).__name__ for name, value in vars(instance).items() if not name.startswith("_")}


def describe_commands(command=None, name="shardctl"):
    command = command or typer.main.get_command(app)
    shown = [parameter for parameter in command.params if not parameter.hidden]
    arguments = [parameter for parameter in shown if parameter.param_type_name == "argument"]
    own = {f"argument {position}": _describe_option(argument) for position, argument in enumerate(arguments)}
    for option in (parameter for parameter in shown if parameter not in arguments):
        own |= {flag: _describe_option(option) for flag in option.opts}
        own |= {flag: {"negates": True} | _describe_option(option) for flag in option.secondary_opts}
    own["required"] = [arguments.index(p) if p in arguments else p.opts[0] for p in shown if p.required]
    described = {name: own}
    for word, subcommand in getattr(command, "commands", {}).items():
        described |= describe_commands(subcommand, f"{name} {word}")
    return described


def describe_json_output(processes, cluster, name):
    env = {"SHARDCTL_BROKER": cluster.address}
    result = processes.run(*JSON_COMMANDS[name], "--json", env=env, input="Some text to score.")
    assert result.returncode == 0, result.stderr
    return field_types(json.loads(result.stdout))


def describe_route(cluster, route, body):
    method, path = route.split()
    body = None if body is None else body | {"model": TINY}
    response = httpx.request(method, cluster.url + path.format(model=TINY), json=body, timeout=60, trust_env=False)
    media_type = response.headers["Content-Type"].partition(";")[0]
    is_json = media_type == "application/json" and method != "HEAD"
    fields = field_types(response.json()) if is_json else {}
    return {"status": response.status_code, "type": media_type, "fields": fields}


def describe_metrics(cluster):
    text = httpx.get(f"{cluster.url}/metrics", timeout=60, trust_env=False).text
    return {
        sample.name: {"type": family.type, "labels": dict.fromkeys(sample.labels, True)}
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def _describe_export(value):
    if not inspect.isclass(value):
        return _describe_function(value)
    if issubclass(value, BaseException):
        return {"code": value.code, "bases": {base.__name__: True for base in value.__mro__[1:-1]}}
    described = {"__init__": _describe_function(value.__init__)}
    if dataclasses.is_dataclass(value):
        described["fields"] = {field.name: position for position, field in enumerate(dataclasses.fields(value))}
        described["frozen"] = value.__dataclass_params__.frozen
    for name, member in inspect.getmembers(value):
        if name.startswith("_") and name not in _SPECIAL_METHODS:
            continue
        if isinstance(member, property):
            described[name] = "property"
        elif callable(member):
            described[name] = _describe_function(member)
    return described


def _describe_function(function):
    parameters, required = {}, []
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind is parameter.VAR_KEYWORD:
            (keywords,) = typing.get_args(typing.get_type_hints(function)[name])
            parameters |= {keyword: {"kind": "KEYWORD_ONLY"} for keyword in keywords.__annotations__}
        elif parameter.kind is parameter.VAR_POSITIONAL:
            parameters["*"] = {"position": position}
        elif name != "self":
            parameters[name] = {"kind": parameter.kind.name}
            if parameter.kind is not parameter.KEYWORD_ONLY:
                parameters[name]["position"] = position
            if parameter.default is parameter.empty:
                required.append(name)
            else:
                parameters[name]["default"] = repr(parameter.default)
    return {"kind": _kind_of(function), "required": required, "parameters": parameters}


def _kind_of(function):
    if inspect.isasyncgenfunction(function):
        return "async generator"
    if inspect.iscoroutinefunction(function):
        return "coroutine"
    return "generator" if inspect.isgeneratorfunction(function) else "function"


def _describe_option(option):
    annotation = option.type_descriptor.annotation
    described = {"default": option.default}
    if typing.get_origin(annotation) is typing.Literal:
        described["choices"] = dict.fromkeys(typing.get_args(annotation), True)
    else:
        described["type"] = annotation.__name__
    if option.multiple:
        described["repeats"] = True
    if option.envvar:
        described["variable"] = option.envvar
    return described
