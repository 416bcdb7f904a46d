"""What quantising costs each side: bytes, and perplexity above its own bf16 on the very same tokens."""

import json
import math
import re
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.models import GGUF_TYPES, Models
from benchmarks.ours import mapped_weight_bytes, serve
from benchmarks.programs import Argument, BenchmarkError, run
from benchmarks.prose import paragraphs
from benchmarks.results import Measurement
from benchmarks.rows import ONE_WORKER
from shardctl import Client
from shardctl.shared.models.dtypes import Dtype

_CHUNKS = 8
_CHUNK_TOKENS = 512
# A logits file starts with a mark of 8 bytes and three int32 sizes. Its token ids follow.
_LOGITS_HEADER_BYTES = 20


def measure_bytes(models: Models, model: str, dtypes: Sequence[Dtype]) -> Iterator[Measurement]:
    for dtype in _quantised(dtypes):
        with serve(models.location(model), dtype, ONE_WORKER) as served:
            ours = mapped_weight_bytes(served.cluster.worker_pids[0])
        peer = gguf_tensor_bytes(models.llama_cpp / "bin", models.gguf(model, dtype))
        detail = f"{ours:,} bytes in our files; {peer:,} in the tensors of {GGUF_TYPES[dtype]}"
        yield Measurement("Weights", model, dtype, [ours / 1e6], "MB", detail)


def measure_perplexity(models: Models, model: str, dtypes: Sequence[Dtype]) -> Iterator[Measurement]:
    if not _quantised(dtypes):
        return
    programs = models.llama_cpp / "bin"

    def served_perplexity(dtype: Dtype, chunks: list[list[int]]) -> float:
        with serve(models.location(model), dtype, ONE_WORKER) as served:
            return our_perplexity(served.client, chunks)

    with tempfile.TemporaryDirectory(dir=models.work) as folder:
        peer_base, chunks = peer_perplexity_and_tokens(programs, models.gguf(model, "bf16"), Path(folder), _CHUNKS)
        our_base = served_perplexity("bf16", chunks)
        for dtype in _quantised(dtypes):
            peer, _ = peer_perplexity_and_tokens(programs, models.gguf(model, dtype), Path(folder), _CHUNKS)
            ours = served_perplexity(dtype, chunks)
            detail = f"ours {our_base:.3f} to {ours:.3f}; {GGUF_TYPES[dtype]} {peer_base:.3f} to {peer:.3f}"
            yield Measurement("Perplexity over bf16's", model, dtype, [ours / our_base], "times", detail)


def _quantised(dtypes: Sequence[Dtype]) -> list[Dtype]:
    return [dtype for dtype in dtypes if dtype in ("q4", "q8")]


def gguf_tensor_bytes(programs: Path, gguf: Path) -> int:
    one_token = ["-p", "0", "-n", "1", "-r", "1"]
    output = run(programs / "llama-bench", "-m", gguf, *one_token, "-o", "jsonl")
    return next(int(json.loads(line)["model_size"]) for line in output.splitlines() if line.startswith("{"))


def peer_perplexity_and_tokens(programs: Path, gguf: Path, scratch: Path, chunks: int) -> tuple[float, list[list[int]]]:
    """What llama-perplexity finds on the first chunks of the prose, and the tokens of each."""
    text = scratch / "text.txt"
    logits = scratch / "logits"
    text.write_text("\n\n".join(paragraphs()), "utf-8")
    sizes: list[Argument] = ["-c", _CHUNK_TOKENS, "-b", _CHUNK_TOKENS, "--chunks", chunks, "-t", ONE_WORKER.threads]
    files: list[Argument] = ["-m", gguf, "-f", text, "--save-all-logits", logits]
    output = run(programs / "llama-perplexity", *files, "--no-warmup", *sizes)
    estimate = re.search(r"Final estimate: PPL = ([\d.]+)", output)
    if not estimate:
        raise BenchmarkError(f"llama-perplexity gave no estimate for {gguf}:\n{output[-1000:]}")
    tokens = np.fromfile(logits, np.int32, chunks * _CHUNK_TOKENS, offset=_LOGITS_HEADER_BYTES)
    return float(estimate[1]), tokens.reshape(chunks, _CHUNK_TOKENS).tolist()


def our_perplexity(client: Client, chunks: list[list[int]]) -> float:
    """Like llama-perplexity, count only what the second half of each chunk predicts."""
    logprobs = [logprob for chunk in chunks for logprob in client.score(chunk)[_CHUNK_TOKENS // 2 :]]
    return math.exp(-statistics.fmean(logprobs))
