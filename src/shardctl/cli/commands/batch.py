"""`batch`: a file of prompts in, a file of answers out."""

import asyncio
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from shardctl.cli.options import AnswerOptions, BrokerOptions, FormatOption, ServedModelOption
from shardctl.cli.own_key import own_key_if_needed
from shardctl.cli.wait_notes import noting_waits
from shardctl.shared.errors import InvalidRequestError


def batch(
    file: Annotated[str, typer.Argument(help="A prompt on each line, or JSON Lines; - reads standard input.")],
    output: Annotated[Path, typer.Option(help="The file that gets a line of JSON for each line, in order.")],
    broker: BrokerOptions,
    answer: AnswerOptions,
    model: ServedModelOption = None,
    format: FormatOption = "auto",
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="How many answers to ask for at once.")] = 256,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what the output holds.")] = False,
) -> None:
    """Answer a file of prompts on a running cluster. A second run goes on where the first stopped."""
    from shardctl.cli.batch.cluster import BatchClient
    from shardctl.cli.batch.prompts import open_prompts
    from shardctl.cli.batch.runner import run_batch

    output = output.expanduser()
    with suppress(OSError):  # one of them does not exist
        if output.samefile("/dev/stdin" if file == "-" else file):
            raise InvalidRequestError(f"{output} is the input. Name another --output.")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with open_prompts(file, format) as prompts, broker.connect() as watcher:
        name = watcher.resolve_model(model)
        with noting_waits(watcher, name):
            client = BatchClient(broker.address, broker.read_key() or own_key_if_needed(broker.address, 5), name)
            asyncio.run(run_batch(client, prompts, output, answer, concurrency, overwrite))
