"""How much sooner the prefix cache lets the second turn of a long conversation begin."""

import statistics
import time
from collections.abc import Iterator

from tokenizers import Tokenizer

from benchmarks.models import Models
from benchmarks.ours import serve
from benchmarks.prose import paragraphs
from benchmarks.results import Measurement
from benchmarks.rows import DECODED_TOKENS, ONE_WORKER
from shardctl import Client
from shardctl.shared.models.dtypes import Dtype

_CONVERSATION_TOKENS = 2000
_DTYPE: Dtype = "q8"


def measure_second_turn(models: Models, model: str, repeats: int) -> Iterator[Measurement]:
    tokenizer = Tokenizer.from_file(str(models.folder(model) / "tokenizer.json"))
    prose = paragraphs()
    first_waits = []
    second_waits = []
    with serve(models.location(model), _DTYPE, ONE_WORKER) as served:
        for repeat in range(repeats):
            # Each conversation opens with another paragraph, so its first turn finds none of them in the cache.
            text = tokenizer.decode(tokenizer.encode("\n\n".join(prose[repeat:])).ids[:_CONVERSATION_TOKENS])
            messages = [{"role": "user", "content": f"{text}\n\nSummarise this."}]
            first_waits.append(_take_turn(served.client, messages))
            messages.append({"role": "user", "content": "Which part of it matters most to a beginner?"})
            second_waits.append(_take_turn(served.client, messages))
    shares = [second / first for first, second in zip(first_waits, second_waits, strict=True)]
    first, second = statistics.median(first_waits), statistics.median(second_waits)
    detail = f"first token after {first:.2f} s, then after {second:.2f} s"
    yield Measurement("Second turn's wait over the first's", model, _DTYPE, shares, "times", detail)


def _take_turn(client: Client, messages: list[dict[str, str]]) -> float:
    """Append the answer to the conversation, and return the seconds until its first token."""
    start = time.perf_counter()
    events = [
        (time.perf_counter(), event.text) for event in client.stream(messages, max_tokens=DECODED_TOKENS, temperature=0)
    ]
    messages.append({"role": "assistant", "content": "".join(text for _, text in events)})
    return events[0][0] - start
