"""`embed`: a vector for each text."""

import json
from typing import Annotated

import typer

from shardctl.cli.answering import read_standard_input
from shardctl.cli.options import BrokerOptions
from shardctl.cli.wait_notes import noting_waits
from shardctl.shared.errors import InvalidRequestError


def embed(
    texts: Annotated[
        list[str], typer.Argument(metavar="TEXT...", help="What to embed; - reads a text a line from standard input.")
    ],
    broker: BrokerOptions,
    model: Annotated[str | None, typer.Option(help="The model to use; by default the first that embeds.")] = None,
    dimensions: Annotated[
        int | None, typer.Option(min=1, help="Keep this many numbers of each vector, scaled to a length of 1.")
    ] = None,
    truncate: Annotated[bool, typer.Option(help="Cut a text that is longer than the model's context.")] = True,
) -> None:
    """Print each text's vector as a line of JSON."""
    all_texts = [text for argument in texts for text in _texts_of(argument)]
    with broker.connect() as client:
        name = client.resolve_model(model)
        with noting_waits(client, name, "embed"):
            vectors = client.embed(all_texts, model=name, dimensions=dimensions, truncate=truncate)
    for vector in vectors:
        print(json.dumps(vector))


def _texts_of(argument: str) -> list[str]:
    """The argument, or the lines of standard input that are not blank."""
    if argument != "-":
        return [argument]
    lines = [line.strip() for line in read_standard_input().split("\n") if line.strip()]
    if not lines:
        raise InvalidRequestError("Standard input has no text.")
    return lines
