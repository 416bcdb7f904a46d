"""Runs a batch: a bounded number of lines at once, and the next as soon as any of them ends."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from shardctl.cli.batch.answerer import LineAnswerer
from shardctl.cli.batch.cluster import BatchClient
from shardctl.cli.batch.display import BatchDisplay
from shardctl.cli.batch.output import ResultFile, open_results
from shardctl.cli.batch.prompts import PromptFile, PromptLine
from shardctl.cli.batch.settings import settings_of
from shardctl.cli.options import AnswerOptions
from shardctl.cli.terminal import say
from shardctl.client.gateway.handlers import Json
from shardctl.shared.errors import ShardctlError

_MAX_OPEN_CHARACTERS = 32_000_000  # of the lines that are being answered; pictures make them long
_TO_GO_ON = "The same command goes on from there"


async def run_batch(
    client: BatchClient, prompts: PromptFile, output: Path, options: AnswerOptions, concurrency: int, overwrite: bool
) -> None:
    async with client:
        model, version = await client.begin()
        settings = settings_of(options, model, version)
        with open_results(output, settings, overwrite) as results:
            lines = results.resume(prompts)
            for name in results.earlier_models:  # or its lines would be recorded as bad from here on
                await client.model(name)
            if 0 < results.written < prompts.line_count:
                say(f"Going on after line {results.written:,} of {prompts.line_count:,}.")
            display = BatchDisplay(results.written, results.earlier_errors, prompts.line_count)
            answerer = LineAnswerer(client, options, display)

            def record(line: PromptLine, result: Json) -> None:
                results.add(line, result)
                display.count(line.number, result)

            try:
                with display:
                    await answer_all(lines, answerer.result_of, record, concurrency)
            except ShardctlError as error:
                raise ShardctlError(f"{error} {_how_far(results, prompts, overwrite)}") from None
            except asyncio.CancelledError:
                say(_how_far(results, prompts, overwrite))
                raise
    say(f"{output} has all {results.written:,} lines, {display.errors:,} of them with an error.")


async def answer_all(
    lines: Iterable[PromptLine],
    answer: Callable[[PromptLine], Awaitable[Json]],
    record: Callable[[PromptLine, Json], None],
    concurrency: int,
) -> None:
    """The first failure cancels the other lines, and is raised."""
    open_lines: dict[int, PromptLine] = {}  # by number
    has_ended = asyncio.Event()

    def is_full() -> bool:
        choices = sum(line.choices for line in open_lines.values())
        characters = sum(line.size for line in open_lines.values())
        return choices >= concurrency or characters >= _MAX_OPEN_CHARACTERS

    async def take(line: PromptLine) -> None:
        try:
            result = await answer(line)
        except ShardctlError as error:
            raise ShardctlError(f"Line {line.number:,} was not answered. {error}") from None
        record(line, result)
        del open_lines[line.number]
        has_ended.set()

    try:
        async with asyncio.TaskGroup() as tasks:
            for line in lines:
                open_lines[line.number] = line
                tasks.create_task(take(line))
                while is_full():
                    has_ended.clear()
                    await has_ended.wait()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


def _how_far(results: ResultFile, prompts: PromptFile, overwrite: bool) -> str:
    ending = " without --overwrite." if overwrite else "."
    return f"{results.path} has {results.written:,} of {prompts.line_count:,} lines. {_TO_GO_ON}{ending}"
