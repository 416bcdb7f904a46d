"""Ollama's routes that list, pull and delete models."""

import asyncio
import hashlib
import math
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from shardctl.client.gateway.client import GatewayClient
from shardctl.client.gateway.completion import RequestContext
from shardctl.client.gateway.dialects.fields import non_empty, parse_fields
from shardctl.client.gateway.dialects.ollama import streamed
from shardctl.client.gateway.dialects.openai import STARTED_AT, timestamp
from shardctl.client.gateway.handlers import Json, StreamedBody
from shardctl.client.gateway.hub_models import hub_options, is_served_from
from shardctl.client.waiting import find_model, is_opened
from shardctl.shared.errors import InvalidRequestError, ModelNotFoundError, ShardctlError
from shardctl.shared.models.aliases import ALIASES
from shardctl.shared.protocol.messages import Load
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.status import ModelStatus, ShardStatus, Status

_NEVER = 32_472_144_000  # the year 2999, in seconds since the epoch
_PROGRESS_SECONDS = 0.25


class _DeleteRequest(Struct):
    model: str = ""
    name: str = ""  # the older field

    def model_name(self) -> str:
        if name := (self.model or self.name).strip():
            return name
        raise InvalidRequestError("The request must name a model.")


class _PullRequest(_DeleteRequest):
    stream: bool = True


async def tags(body: Json, context: RequestContext) -> Json:
    status = await context.client.recent_status()
    entries = []
    for model in status.models:
        if model.state != "failed":
            entries += [_model_entry(model) | {"name": name, "model": name} for name in _names(model)]
    return {"models": entries}


async def running(body: Json, context: RequestContext) -> Json:
    status = await context.client.fresh_status()
    entries = [
        _model_entry(model) | {"expires_at": _expires_at(model), "size_vram": 0, "context_length": model.context}
        for model in status.models
        if model.state == "ready"
    ]
    return {"models": entries}


async def show(body: Json, context: RequestContext) -> Json:
    model = await context.client.model(str(body.get("model") or body.get("name") or ""))
    return {
        "modelfile": "",
        "parameters": "",
        "template": "",
        "details": _details(model),
        "model_info": {
            "general.architecture": model.family,
            "general.basename": model.id,
            f"{model.family}.context_length": model.context,
            f"{model.family}.block_count": model.layers,
            **non_empty(**{f"{model.family}.embedding_length": model.dimensions}),
        },
        "capabilities": _capabilities(model),
        "modified_at": timestamp(STARTED_AT),
    }


async def delete(body: Json, context: RequestContext) -> Json:
    operator = await context.operator()
    await operator.unload_named(parse_fields(_DeleteRequest, body, context, {}).model_name())
    return {}


async def pull(body: Json, context: RequestContext) -> Json | StreamedBody:
    operator = await context.operator()
    request = parse_fields(_PullRequest, body, context, {})
    name = request.model_name().removesuffix(":latest")
    progress = _pull(operator, replace(hub_options(name, name), on_demand=True))
    if request.stream:
        return streamed(progress)
    async for _ in progress:
        pass
    return {"status": "success"}


async def _pull(operator: GatewayClient, options: ServeOptions) -> AsyncIterator[Json]:
    """A model that is served already keeps its options. A new one is unloaded again unless the pull succeeds."""
    yield {"status": "pulling manifest"}
    served = _find_served(await operator.fresh_status(), options)
    try:
        if served is None:
            await operator.command(partial(Load, order=options))
        elif served.options and is_served_from(served, options) and options.id not in _names(served):
            await operator.command(partial(Load, order=served.options, other_name=options.id))
        async for line in _fetch_weights(operator, await operator.opened_model(options.id)):
            yield line
    except BaseException:  # a client that hangs up cancels the pull
        if served is None:
            with suppress(ShardctlError):
                await operator.unload_named(options.id)
        raise
    yield {"status": "success"}


def _find_served(status: Status, options: ServeOptions) -> ModelStatus | None:
    """The model of that name, or else with that checkpoint. One that could not be opened does not count."""
    usable = tuple(model for model in status.models if is_opened(model) or model.state != "failed")
    with suppress(ModelNotFoundError):
        return find_model(replace(status, models=usable), options.id)
    return next((model for model in usable if is_served_from(model, options)), None)


async def _fetch_weights(operator: GatewayClient, model: ModelStatus) -> AsyncIterator[Json]:
    """Each worker fetches only its own part, so the model is placed for a moment."""
    total = model.weight_bytes or 0
    line = {"status": f"pulling {_digest(model)[:12]}", "digest": f"sha256:{_digest(model)}", "total": total}
    if model.state != "ready":
        keep_alive = 0 if model.state == "idle" else None  # otherwise it is being placed for someone else
        placing = asyncio.create_task(operator.place(model, keep_alive, timeout=math.inf))
        completed = 0
        try:
            while not placing.done():
                yield line | {"completed": completed}
                await asyncio.wait([placing], timeout=_PROGRESS_SECONDS)
                shards = (await operator.model(model.id)).shards
                completed = max(completed, int(total * _fetched_share(shards)))
            placing.result()
        finally:
            placing.cancel()
    yield line | {"completed": total}


def _fetched_share(shards: tuple[ShardStatus, ...]) -> float:
    fetched = 0.0
    for shard in shards:
        progress = shard.progress
        if shard.state == "ready" or (progress and progress.phase in ("loading", "compiling")):
            fetched += shard.weight_bytes
        elif progress and progress.phase == "downloading" and progress.total:
            fetched += shard.weight_bytes * progress.done / progress.total
    return fetched / max(sum(shard.weight_bytes for shard in shards), 1)


def _names(model: ModelStatus) -> list[str]:
    aliases = [alias for alias, id in ALIASES.items() if id == model.id]
    return list(dict.fromkeys((model.id, *model.other_names, *aliases)))


def _expires_at(model: ModelStatus) -> str:
    seconds = math.inf if model.expires_in is None else model.expires_in
    return timestamp(min(time.time() + seconds, _NEVER))


def _capabilities(model: ModelStatus) -> list[str]:
    if model.task != "generate":
        return ["embedding" if model.task == "embed" else "rerank"]
    optional = {"insert": model.can_fill_in, "thinking": model.can_think, "vision": model.can_see}
    return ["completion", "tools", *(name for name, is_able in optional.items() if is_able)]


def _model_entry(model: ModelStatus) -> Json:
    return {
        "name": model.id,
        "model": model.id,
        "details": _details(model),
        "modified_at": timestamp(STARTED_AT),
        "size": model.weight_bytes or 0,
        "digest": _digest(model),
    }


def _details(model: ModelStatus) -> Json:
    return {
        "parent_model": "",
        "format": "safetensors",
        "family": model.family or "",
        "families": [model.family or ""],
        "parameter_size": "",
        "quantization_level": (model.dtype or "").upper(),
    }


def _digest(model: ModelStatus) -> str:
    return hashlib.sha256(ascii((model.id, model.version, model.dtype)).encode()).hexdigest()
