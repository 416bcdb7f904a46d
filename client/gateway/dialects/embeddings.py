"""OpenAI's /v1/embeddings, and Ollama's /api/embed and /api/embeddings."""

import asyncio
import base64
import struct
import time
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from shardctl.client.embedding import EmbeddingBatch, EmbeddingInput, normalised, parse_texts
from shardctl.client.gateway.completion import RequestContext, check_text_count
from shardctl.client.gateway.dialects.fields import parse_fields
from shardctl.client.gateway.dialects.ollama import keep_alive_seconds
from shardctl.client.gateway.handlers import Json
from shardctl.shared.errors import InvalidRequestError

_VECTORS_AT_ONCE = 16


class _OpenAiRequest(Struct, kw_only=True):
    model: str | None = None
    input: str | list[Any]
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    truncate: bool = False  # not OpenAI's: cut a text that is past the context


class _OllamaFields(Struct):
    model: str | None = None
    keep_alive: float | str | None = None


class _OllamaRequest(_OllamaFields):
    input: str | list[str] = ""
    dimensions: Annotated[int, Meta(ge=0)] = 0
    truncate: bool = True


class _OlderOllamaRequest(_OllamaFields):
    prompt: str = ""


async def openai_embeddings(body: Json, context: RequestContext) -> Json:
    request = parse_fields(_OpenAiRequest, body, context, {})
    if isinstance(request.input, list) and request.input and not isinstance(request.input[0], int):
        check_text_count(len(request.input))  # before each is looked at
    texts = parse_texts(request.input)
    if not texts:
        raise InvalidRequestError("The input is empty.")
    for number, text in enumerate(texts, 1):
        if not text:
            raise InvalidRequestError(f"Text {number:,} of the input is empty.")
    translated = EmbeddingInput(texts=texts, dimensions=request.dimensions, truncate=request.truncate)
    batch = await context.embed(request.model, translated)
    vectors = await _encode_vectors(batch, len(texts), _as_base64 if request.encoding_format == "base64" else list)
    return {
        "object": "list",
        "data": [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)],
        "model": batch.model,
        "usage": {"prompt_tokens": batch.tokens, "total_tokens": batch.tokens},
    }


async def ollama_embed(body: Json, context: RequestContext) -> Json:
    """Ollama scales every vector to a length of 1."""
    started_ns = time.perf_counter_ns()
    request = parse_fields(_OllamaRequest, body, context, {})
    texts = [request.input] if request.input and isinstance(request.input, str) else list(request.input)
    batch = await _embed_for_ollama(request, texts, request.truncate, context)
    vectors = await _encode_vectors(batch, len(texts), lambda vector: normalised(vector[: request.dimensions or None]))
    return {
        "model": request.model or batch.model,
        "embeddings": vectors,
        "total_duration": time.perf_counter_ns() - started_ns,
        "load_duration": 0,
        "prompt_eval_count": batch.tokens,
    }


async def ollama_embeddings(body: Json, context: RequestContext) -> Json:
    """Ollama's older route takes one text, and gives the vector as the model does."""
    request = parse_fields(_OlderOllamaRequest, body, context, {})
    batch = await _embed_for_ollama(request, [request.prompt] if request.prompt else [], truncate=True, context=context)
    return {"embedding": batch.vector(0) if request.prompt else []}


async def _embed_for_ollama(
    request: _OllamaFields, texts: list[str], truncate: bool, context: RequestContext
) -> EmbeddingBatch:
    """Without texts, clients only want the model loaded or unloaded."""
    model = await context.client.ready_model(request.model, "embed")
    keep_alive = keep_alive_seconds(request.keep_alive, model, context)
    if not texts:
        await context.client.keep(model, keep_alive)
    return await context.embed(model.id, EmbeddingInput(texts=texts, truncate=truncate, keep_alive=keep_alive))


async def _encode_vectors(
    batch: EmbeddingBatch, count: int, convert: Callable[[list[float]], object]
) -> list[msgspec.Raw]:
    """Write the vectors as JSON a few at a time, so that other users' streams go on meanwhile."""
    encoded = []
    for index in range(count):
        encoded.append(msgspec.Raw(msgspec.json.encode(convert(batch.vector(index)))))
        if len(encoded) % _VECTORS_AT_ONCE == 0:
            await asyncio.sleep(0)
    return encoded


def _as_base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
