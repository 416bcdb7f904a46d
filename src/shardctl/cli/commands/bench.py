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

from shardctl.cli.options import BrokerOptions, JsonFlag, ServedModelOption
from shardctl.cli.terminal import stderr
from shardctl.client.blocking import Client
from shardctl.shared.errors import ContextLengthError, InvalidRequestError

_MAX_STREAMS = 256
_PROSE = "A river runs from the hills to the sea, past mills, towns and orchards, and carries a little of each. "


@dataclass(frozen=True)
class Measurement:
    """The results at one level of concurrency."""

    concurrency: int
    first_token_p50_ms: float
    first_token_p99_ms: float
    inter_token_p50_ms: float
    inter_token_p99_ms: float
    tokens_per_second: float  # of all streams, from the first request to the last token, prefill included


def bench(
    broker: BrokerOptions,
    concurrency: Annotated[str, typer.Option(help="Numbers of simultaneous streams to try.")] = "1,4,8",
    prompt_tokens: Annotated[int, typer.Option(min=1, max=1_000_000, help="Tokens in each prompt.")] = 64,
    max_tokens: Annotated[int, typer.Option(min=2, help="Tokens in each answer.")] = 64,
    repeats: Annotated[int, typer.Option(min=1, help="Rounds at each concurrency.")] = 3,
    model: ServedModelOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure first-token time, inter-token time and total tokens/s, with the prefix cache and drafts off."""
    levels = _parse_levels(concurrency)
    with broker.connect() as client:
        model = client.ready_model(model).id
        ids = client.generate(_PROSE, model=model, max_tokens=0).prompt_ids
        prompt = list(itertools.islice(itertools.cycle(ids), prompt_tokens))
        _arrival_times(client, model, prompt[:1], tokens=2)  # warm up: the first step also faults pages in
        measurements = []
        for streams in levels:
            with stderr.status(f"measuring {streams} at once"):
                rounds = [_run_round(client, model, prompt, max_tokens, streams) for _ in range(repeats)]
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
    """Reduce arrival times to figures. `rounds[r][s][t]` is when token t of stream s came, from round r's start."""
    all_streams = [stream for streams in rounds for stream in streams]
    first_tokens = [stream[0] for stream in all_streams]
    gaps = [later - earlier for stream in all_streams for earlier, later in itertools.pairwise(stream)]
    tokens = sum(len(stream) for stream in all_streams)
    seconds = sum(max(stream[-1] for stream in streams) for streams in rounds)
    return Measurement(
        concurrency=len(rounds[0]),
        first_token_p50_ms=_percentile_ms(first_tokens, 0.5),
        first_token_p99_ms=_percentile_ms(first_tokens, 0.99),
        inter_token_p50_ms=_percentile_ms(gaps, 0.5),
        inter_token_p99_ms=_percentile_ms(gaps, 0.99),
        tokens_per_second=round(tokens / seconds, 2),
    )


def _run_round(client: Client, model: str | None, prompt: list[int], tokens: int, streams: int) -> list[list[float]]:
    pool = ThreadPoolExecutor(streams)
    try:
        start = time.perf_counter()
        answers = pool.map(lambda _: _arrival_times(client, model, prompt, tokens), range(streams))
        return [[moment - start for moment in answer] for answer in answers]
    finally:
        pool.shutdown(wait=False)  # on Ctrl-C, closing the client ends the streams


def _arrival_times(client: Client, model: str | None, prompt: list[int], tokens: int) -> list[float]:
    events = client.stream(
        prompt, model=model, max_tokens=tokens, temperature=0, ignore_eos=True, prefix_cache=False, speculate=False
    )
    moments = [time.perf_counter() for event in events if event.token is not None]
    if len(moments) < tokens:
        raise ContextLengthError(
            f"The context ended after {len(prompt) + len(moments):,} tokens. Lower --prompt-tokens or --max-tokens."
        )
    return moments


def _percentile_ms(seconds: list[float], share: float) -> float:
    rank = math.ceil(share * len(seconds))
    return round(1000 * sorted(seconds)[rank - 1], 2)


def _parse_levels(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and 1 <= int(part) <= _MAX_STREAMS for part in parts):
        raise InvalidRequestError(f"--concurrency takes numbers from 1 to {_MAX_STREAMS} like 1,4,8, not {text!r}.")
    return [int(part) for part in parts]
