"""The routes with which an operator loads and unloads models, and sees and cancels requests."""

from functools import partial
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from shardctl.client.gateway.completion import RequestContext
from shardctl.client.gateway.dialects.fields import parse_fields
from shardctl.client.gateway.errors import HttpError
from shardctl.client.gateway.handlers import Json
from shardctl.client.gateway.hub_models import hub_options
from shardctl.shared.errors import AuthenticationError, ModelNotFoundError
from shardctl.shared.models.dtypes import Dtype
from shardctl.shared.protocol.messages import Load
from shardctl.shared.protocol.steps import Count


class _LoadRequest(Struct):
    model: str
    name: str = ""
    dtype: Dtype | Literal["auto"] = "auto"
    on_demand: bool = False


class _UnloadRequest(Struct):
    model: Annotated[str, Meta(min_length=1)]


class _CancelRequest(Struct):
    id: Count


async def describe(body: Json, context: RequestContext) -> Json:
    """What the web page needs to know of its caller and of this gateway."""
    client = context.client
    try:
        default_model = client.default_model(await client.recent_status(), "generate").id
    except ModelNotFoundError:
        default_model = None
    return {
        "is_operator": await _is_operator(context),
        "default_model": default_model,
        "needs_key": client.settings.needs_key,
    }


async def load(body: Json, context: RequestContext) -> Json:
    operator = await context.operator()
    request = parse_fields(_LoadRequest, body, context, {"adapter": None, "revision": None})
    options = hub_options(request.model, request.name.strip())
    options = msgspec.structs.replace(options, dtype=request.dtype, on_demand=request.on_demand)
    await operator.command(partial(Load, order=options))
    return {"id": options.id}


async def unload(body: Json, context: RequestContext) -> Json:
    operator = await context.operator()
    request = parse_fields(_UnloadRequest, body, context, {})
    return {"id": await operator.unload_named(request.model)}


async def requests(body: Json, context: RequestContext) -> Json:
    operator = await context.operator()
    return {"requests": await operator.requests()}


async def cancel(body: Json, context: RequestContext) -> Json:
    operator = await context.operator()
    request = parse_fields(_CancelRequest, body, context, {})
    await operator.cancel_request(request.id)
    return {"id": request.id}


async def _is_operator(context: RequestContext) -> bool:
    try:
        await context.operator()
    except (HttpError, AuthenticationError):
        return False
    return True
