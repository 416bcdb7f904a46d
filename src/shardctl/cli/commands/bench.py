"""`bench`: how fast a running cluster answers."""

import dataclasses
import itertools
import json
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from shardctl.cli.options import BrokerOptions, JsonFlag, ServedModel
from shardctl.cli.terminal import stderr
from shardctl.client.blocking import Client
from shardctl.shared.errors import ContextLengthError, InvalidRequestError

_MOST_STREAMS = 256
_PROSE = "A river runs from the hills to the sea, past mills, towns and orchards, and carries a little of each. "


@dataclass(frozen=True)
class Measurement:
    """Times are in milliseconds. `tokens_per_second` is from the first request to the last token, prompts included."""

    concurrency: int
    first_token_p50_ms: float
    first_token_p99_ms: float
    inter_token_p50_ms: float
    inter_token_p99_ms: float
    tokens_per_second: float


def bench(
    broker: BrokerOptions,
    concurrency: Annotated[str, typer.Option(help="Numbers of simultaneous streams to try.")] = "1,4,8",
    prompt_tokens: Annotated[int, typer.Option(min=1, max=1_000_000, help="In each prompt.")] = 64,
    max_tokens: Annotated[int, typer.Option(min=2, help="In each answer.")] = 64,
    repeats: Annotated[int, typer.Option(min=1, help="Rounds at each concurrency.")] = 3,
    model: ServedModel = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure first-token time, inter-token time and total tokens/s, with the prefix cache off."""
    levels = _parse_levels(concurrency)
    with broker.connect() as client:
        model = client.resolve_model(model)
        client.wait_ready(model=model)
        ids = client.generate(_PROSE, model=model, max_tokens=0).prompt_ids
        prompt = list(itertools.islice(itertools.cycle(ids), prompt_tokens))
        _arrivals(client, model, prompt[:1], 2)  # the first step also faults pages in
        measurements = []
        for streams in levels:
            with stderr.status(f"measuring {streams} at once"):
                rounds = [_round(client, model, prompt, max_tokens, streams) for _ in range(repeats)]
            measurements.append(summarise(rounds))
    if as_json:
        print(json.dumps([dataclasses.asdict(measurement) for measurement in measurements], indent=2))
        return
    table = Table("streams", "first token p50", "p99", "inter-token p50", "p99", "total tokens/s", box=None)
    for measurement in measurements:
        streams, *times, speed = dataclasses.astuple(measurement)
        table.add_row(str(streams), *(f"{milliseconds:,.1f} ms" for milliseconds in times), f"{speed:,.1f}")
    Console(highlight=False).print(table)


def summarise(rounds: list[list[list[float]]]) -> Measurement:
    """Each round has, for each stream, the seconds from the start of the round at which its tokens arrived."""
    streams = [stream for streams in rounds for stream in streams]
    firsts = [stream[0] for stream in streams]
    gaps = [later - earlier for stream in streams for earlier, later in itertools.pairwise(stream)]
    seconds = sum(max(stream[-1] for stream in streams) for streams in rounds)
    times = [round(1000 * _percentile(values, share), 2) for values in (firsts, gaps) for share in (0.5, 0.99)]
    return Measurement(
        len(rounds[0]), times[0], times[1], times[2], times[3], round(sum(map(len, streams)) / seconds, 2)
    )


def _round(client: Client, model: str | None, prompt: list[int], tokens: int, streams: int) -> list[list[float]]:
    pool = ThreadPoolExecutor(streams)
    try:
        start = time.perf_counter()
        answers = pool.map(lambda _: _arrivals(client, model, prompt, tokens), range(streams))
        return [[moment - start for moment in answer] for answer in answers]
    finally:
        pool.shutdown(wait=False)  # on Ctrl-C, closing the client ends the streams


def _arrivals(client: Client, model: str | None, prompt: list[int], tokens: int) -> list[float]:
    events = client.stream(prompt, model=model, max_tokens=tokens, temperature=0, ignore_eos=True, prefix_cache=False)
    moments = [time.perf_counter() for event in events if event.token is not None]
    if len(moments) < tokens:
        raise ContextLengthError(
            f"The context ended after {len(prompt) + len(moments):,} tokens. Lower --prompt-tokens or --max-tokens."
        )
    return moments


def _percentile(values: list[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def _parse_levels(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and 1 <= int(part) <= _MOST_STREAMS for part in parts):
        raise InvalidRequestError(f"--concurrency takes numbers from 1 to {_MOST_STREAMS} like 1,4,8, not {text!r}.")
    return [int(part) for part in parts]
