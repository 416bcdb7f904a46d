"""Cohere's /v1/rerank and /v2/rerank."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from shardctl.client.embedding import EmbeddingInput
from shardctl.client.gateway.completion import RequestContext, check_text_count
from shardctl.client.gateway.dialects import openai
from shardctl.client.gateway.dialects.fields import new_id, parse_fields
from shardctl.client.gateway.handlers import Json
from shardctl.shared.errors import InvalidRequestError, ShardctlError


class _Request(Struct, kw_only=True):
    model: str | None = None
    query: Annotated[str, Meta(min_length=1)]
    documents: list[str | Json]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = False
    rank_fields: Annotated[list[str], Meta(max_length=64)] = []  # of documents that are objects


def error(failure: ShardctlError) -> Json:
    """Cohere's form, and OpenAI's beside it, which clients of other local servers read."""
    return {"message": str(failure)} | openai.error(failure)


async def rerank(body: Json, context: RequestContext) -> Json:
    request = parse_fields(_Request, body, context, {})
    check_text_count(len(request.documents))
    documents = [{"text": document} if isinstance(document, str) else document for document in request.documents]
    texts = [
        document if isinstance(document, str) else _text_of(document, request.rank_fields or ["text"], number)
        for number, document in enumerate(request.documents, 1)
    ]
    batch = await context.embed(request.model, EmbeddingInput(texts=texts, query=request.query))
    scores = [score for (score,) in batch.vectors()]
    results = []
    for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: request.top_n]:
        score = _sigmoid(scores[index]) if batch.scores_are_logits else scores[index]
        result: Json = {"index": index, "relevance_score": score}
        if request.return_documents:
            result["document"] = documents[index]
        results.append(result)
    return {
        "id": new_id("rerank-"),
        "model": batch.model,
        "results": results,
        "meta": {"tokens": {"input_tokens": batch.tokens}},
        "usage": {"total_tokens": batch.tokens},  # as other local servers have it
    }


def _sigmoid(logit: float) -> float:
    """Cohere's scores go from 0 to 1, and programs set thresholds by that."""
    return (1 + math.tanh(logit / 2)) / 2


def _text_of(document: Json, fields: list[str], number: int) -> str:
    for field in fields:
        if not isinstance(document.get(field), str):
            raise InvalidRequestError(f"Document {number:,} has no string in the field {field!r:.80}.")
    return "\n".join(document[field] for field in dict.fromkeys(fields))
