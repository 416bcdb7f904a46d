"""The gateway's ASGI app: its routes, the web page, and the checks around them."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from shardctl.client.gateway import monitoring, operators
from shardctl.client.gateway.client_pool import ClientPool
from shardctl.client.gateway.dialects import (
    anthropic,
    cohere,
    embeddings,
    ollama,
    ollama_models,
    openai,
    openai_chat,
    openai_completions,
    openai_responses,
    vllm,
)
from shardctl.client.gateway.dispatch import DROPPED_MESSAGES_HEADER, ErrorFormatter, HandlerResponse, error_response
from shardctl.client.gateway.errors import HttpError
from shardctl.client.gateway.handlers import Handler
from shardctl.client.gateway.ignored_fields import IGNORED_FIELDS_HEADER, IgnoredFields
from shardctl.client.gateway.origin_check import check_origin
from shardctl.client.gateway.request_body import BodyBudget
from shardctl.client.gateway.settings import GatewaySettings

_ROUTES: dict[str, Handler] = {
    "GET /v1/models": openai.models,
    "GET /v1/models/{model:path}": openai.model,
    "POST /v1/chat/completions": openai_chat.complete,
    "POST /v1/completions": openai_completions.complete,
    "POST /v1/responses": openai_responses.respond,
    "POST /v1/embeddings": embeddings.openai_embeddings,
    "POST /v1/rerank": cohere.rerank,
    "POST /v2/rerank": cohere.rerank,
    "POST /v1/messages": anthropic.messages,
    "POST /v1/messages/count_tokens": anthropic.count_tokens,
    "POST /api/chat": ollama.chat,
    "POST /api/generate": ollama.generate,
    "POST /api/embed": embeddings.ollama_embed,
    "POST /api/embeddings": embeddings.ollama_embeddings,
    "GET /api/tags": ollama_models.tags,
    "POST /api/show": ollama_models.show,
    "GET /api/ps": ollama_models.running,
    "POST /api/pull": ollama_models.pull,
    "DELETE /api/delete": ollama_models.delete,
    "GET /api/version": ollama.version,
    "POST /tokenize": vllm.tokenize,
    "POST /detokenize": vllm.detokenize,
    "GET /tokenizer_info": vllm.tokenizer_info,
    "GET /ready": monitoring.ready,
    "GET /status": monitoring.status,
    "GET /metrics": monitoring.metrics,
    "GET /operator": operators.describe,
    "POST /operator/load": operators.load,
    "POST /operator/unload": operators.unload,
    "GET /operator/requests": operators.requests,
    "POST /operator/cancel": operators.cancel,
}

_WEB_FOLDER = Path(__file__).with_name("web")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def create_app(settings: GatewaySettings) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    clients = ClientPool(settings)
    ignored_fields = IgnoredFields()
    bodies = BodyBudget()

    def endpoint(handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            return HandlerResponse(request, handler, _error_formatter(request), clients, ignored_fields, bodies)

        return handle

    for route, handler in _ROUTES.items():
        method, path = route.split()
        app.add_api_route(path, endpoint(handler), methods=[method, "HEAD"] if method == "GET" else [method])

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.api_route("/", methods=["GET", "HEAD"])
    @app.get("/web/{name:path}")
    def page(name: str = "index.html") -> Response:
        for file in _WEB_FOLDER.rglob("*"):  # so that no path is ever built from the request
            if file.relative_to(_WEB_FOLDER).as_posix() == name and file.is_file():
                media_type = _MEDIA_TYPES.get(file.suffix, "text/plain")  # as a licence is
                return Response(file.read_bytes(), headers=_PAGE_HEADERS, media_type=media_type)
        raise HTTPException(404)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"There is no route {request.method} {request.scope['path']:.200}."
        return error_response(HttpError(error.status_code, message), _error_formatter(request))

    with_cors = CORSMiddleware(
        app,
        allow_origins=settings.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=[IGNORED_FIELDS_HEADER, DROPPED_MESSAGES_HEADER],
        allow_private_network=True,
    )
    return with_cors if settings.needs_key else _with_origin_check(with_cors, settings)


def _with_origin_check(app: ASGIApp, settings: GatewaySettings) -> ASGIApp:
    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            check_origin(request.headers, settings.allowed_origins)
        except HttpError as error:
            await error_response(error, _error_formatter(request))(scope, receive, send)
        else:
            await app(scope, receive, send)

    return checked


def _error_formatter(request: Request) -> ErrorFormatter:
    path = request.scope["path"]
    if path.startswith("/v1/messages") or "anthropic-version" in request.headers:
        return anthropic.error
    if path.endswith("/rerank"):
        return cohere.error
    return ollama.error if path.startswith("/api/") else openai.error
