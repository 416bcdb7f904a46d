"""`eval`: a model's loss on a text, through the whole pipeline."""

import json
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import typer
from rich.progress import track

from shardctl.cli.documents import DEFAULT_WINDOW, Document, cut_into_windows, read_documents
from shardctl.cli.options import BrokerOptions, FieldOption, FormatOption, JsonFlag, ServedModelOption
from shardctl.cli.terminal import stderr
from shardctl.client.blocking import Client
from shardctl.shared.errors import InvalidRequestError

# Enough to keep every stage busy.
_WINDOWS_AT_ONCE = 4


def eval_(
    file: Annotated[str, typer.Argument(help="Plain text or JSON Lines; - reads standard input.")],
    broker: BrokerOptions,
    window: Annotated[
        int | None,
        typer.Option(min=2, help=f"Tokens scored together; by default the context, up to {DEFAULT_WINDOW}."),
    ] = None,
    format: FormatOption = "auto",
    field: FieldOption = "text",
    model: ServedModelOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure loss and perplexity. Every token of a document but its first is scored once."""
    documents = read_documents(file, format, field)
    pool = ThreadPoolExecutor(_WINDOWS_AT_ONCE)
    with broker.connect() as client:
        served = client.ready_model(model)
        model = served.id
        context = served.context or 0
        size = window or min(context, DEFAULT_WINDOW)
        if size > context:
            raise InvalidRequestError(f"--window is {size:,}, and the context holds {context:,}.")
        windows = [ids for document in documents for ids in _windows(client, model, document, size)]
        if not windows:
            raise InvalidRequestError("There is nothing to score: no document has two tokens.")
        try:
            logprobs = pool.map(lambda ids: math.fsum(client.score(ids, model=model)), windows)
            with_progress = track(
                logprobs, "scoring", total=len(windows), console=stderr, transient=True, disable=not stderr.is_terminal
            )
            total_logprob = math.fsum(with_progress)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    tokens = sum(len(ids) - 1 for ids in windows)
    loss = -total_logprob / tokens
    perplexity = math.exp(min(loss, 700))  # more would overflow
    if as_json:
        print(json.dumps({"documents": len(documents), "tokens": tokens, "loss": loss, "perplexity": perplexity}))
    else:
        print(f"documents   {len(documents):,}")
        print(f"tokens      {tokens:,}")
        print(f"loss        {loss:.4f}")
        print(f"perplexity  {perplexity:.4f}")


def _windows(client: Client, model: str | None, document: Document, size: int) -> list[Sequence[int]]:
    try:
        ids = client.generate(document.content, model=model, max_tokens=0).prompt_ids
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{document.location}: {error}") from None
    return cut_into_windows(ids, size)
