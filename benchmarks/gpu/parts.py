"""The parts of a run. Each has a process of its own, which gives the card back however it ends."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu import bundle, llama_cpp
from benchmarks.gpu.checkpoints import TITLES, Checkpoints
from benchmarks.gpu.figures import ROWS, GpuResults, load_results
from benchmarks.gpu.options import CHECKS, MOST_TOKENS, Options, parse_options
from benchmarks.ours import Served, serve, tokens_per_second
from benchmarks.peer import Peer
from benchmarks.programs import BenchmarkError
from benchmarks.rows import LONG_CONTEXT, Decode, Layout, Workload
from shardctl import ShardctlError
from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.shared.models.spec import Model, ShardSpec
from shardctl.shared.protocol.options import ServeOptions

RESULTS = "results.json"
KV_TOKENS = 2 * (LONG_CONTEXT + 2 * MOST_TOKENS)  # room for a cached context beside a running one
_CONTEXT = KV_TOKENS // 2
_THREADS = 4
# The weights that each timed part needs.
WEIGHTS = {name: name for name in TITLES} | {"llama-q4_k_m": "q4_k_m", "llama-bf16": "bf16", "two-workers": "q4_k_m"}

_ENGINE_TESTS = "tests/worker/engines/tinygrad"
_REFERENCES = f"{_ENGINE_TESTS}/test_accuracy.py"
_SAMPLER = f"{_ENGINE_TESTS}/test_sampling.py"
_TESTS = {
    "references": [_REFERENCES],
    "sampler": [_SAMPLER],
    "failover": ["tests/cluster/test_engines.py::test_a_device_and_a_processor_survive_the_loss_of_either"],
    "kernels": [_ENGINE_TESTS, "--ignore", _REFERENCES, "--ignore", _SAMPLER],
}
# Each takes a few hundred MB of the card.
_MOST_TEST_PROCESSES = 8


def command_for(part: str, options: Options, arguments: list[str]) -> list[str]:
    """`arguments` are those that `options` were read from."""
    if part not in CHECKS:
        return [sys.executable, "-m", __name__, part, *arguments]
    processes = min(len(os.sched_getaffinity(0)) // 2, _MOST_TEST_PROCESSES)
    tests = [str(bundle.ROOT / each) if each.startswith("tests/") else each for each in _TESTS[part]]
    # Only these plugins, whatever others the machine's Python has.
    pytest = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload", "-p", "xdist", "-p", "timeout"]
    pytest += ["-o", f"cache_dir={options.work / 'tests'}", f"--numprocesses={processes if processes > 1 else 0}"]
    return [*pytest, f"--device={options.device}", *tests]


def checkpoints_of(options: Options) -> Checkpoints:
    return Checkpoints(options.work / "models", options.shape, options.bundle / bundle.TOKENIZER)


def misfit(weights: str, options: Options, results: GpuResults) -> str | None:
    """Why the card cannot hold those weights, if it cannot."""
    needed = checkpoints_of(options).bytes_needed(weights, KV_TOKENS)
    free = results.card and results.card.free_bytes
    if free is None or needed <= free:
        return None
    return f"{TITLES[weights]} needs {needed / 1e9:.1f} GB, and the card has {free / 1e9:.1f} GB free."


class Part:
    """The work of every part but the checks, which are pytest's."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._checkpoints = checkpoints_of(options)
        results = load_results(options.work / RESULTS)
        assert results, "the schedule writes them first"
        self._results = results

    def run(self, name: str) -> None:
        match name:
            case "card":
                self._measure_card()
            case "build":
                self._peer_programs()
            case "checkpoints":
                self._make_checkpoints()
            case "llama-q4_k_m" | "llama-bf16":
                self._measure_peer(WEIGHTS[name])
            case "two-workers":
                with self._empty_cache(), self._serve(WEIGHTS[name], workers=2) as served:
                    self._measure_rows(served, WEIGHTS[name], workers=2)
            case "profile":
                self._profile()
            case _:
                self._measure_one_worker(WEIGHTS[name])

    def _measure_card(self) -> None:
        from benchmarks.gpu.device import measure_card

        self._results.card = measure_card(self._options.device)
        self._save()

    def _peer_programs(self) -> Path:
        options = self._options
        if options.llama_cpp:
            return options.llama_cpp / "bin"
        return llama_cpp.build(options.bundle / bundle.LLAMA_CPP, options.work / "llama.cpp", options.device)

    def _make_checkpoints(self) -> None:
        for weights in self._wanted_weights():
            self._checkpoints.path(weights)
        os.sync()  # or the disk would still be busy while a start is timed

    def _wanted_weights(self) -> list[str]:
        """Those of the parts that were named, or else all, if they fit."""
        named = [WEIGHTS[part] for part in self._options.parts or () if part in WEIGHTS]
        return [each for each in dict.fromkeys(named or TITLES) if not misfit(each, self._options, self._results)]

    def _measure_peer(self, weights: str) -> None:
        layout = Layout(workers=1, threads=min(_THREADS, len(os.sched_getaffinity(0))))
        is_on_gpu = self._options.device != "CPU"
        peer = Peer(self._peer_programs(), self._checkpoints.path(weights), layout, is_on_gpu)
        for name, workload in self._workloads(workers=1):
            with peer.measuring(workload, "on", 1 + self._options.repeats) as measure:
                measure()
                speeds = [measure() for _ in range(self._options.repeats)]
            self._results.peer.setdefault(weights, {})[name] = speeds
            self._save()

    def _measure_one_worker(self, weights: str) -> None:
        self._checkpoints.path(weights)  # making it is no part of a start
        with self._empty_cache():
            for kind in ("cold", "warm"):
                started = time.monotonic()
                with self._serve(weights, workers=1) as served:
                    self._results.starts.setdefault(weights, {})[kind] = time.monotonic() - started
                    self._save()
                    if kind == "cold":
                        self._measure_rows(served, weights, workers=1)

    def _measure_rows(self, served: Served, weights: str, workers: int) -> None:
        model = self._model(weights)
        self._results.streamed_bytes[weights] = ShardSpec(model, 0, model.architecture.layer_count).streamed_bytes
        for name, workload in self._workloads(workers):
            tokens_per_second(served.client, workload)  # like llama.cpp's first, it does not count
            speeds = [tokens_per_second(served.client, workload) for _ in range(self._options.repeats)]
            self._results.ours.setdefault(weights, {})[name] = speeds
            self._save()

    def _profile(self) -> None:
        from benchmarks.gpu.device import profile

        wanted = self._wanted_weights()
        if not wanted:
            raise BenchmarkError("None of the checkpoints fits the card.")
        for weights in wanted:
            with self._empty_cache():
                for step, kernels in profile(self._model(weights), self._options.device):
                    self._results.profiles.setdefault(weights, {})[step] = kernels
                    self._save()

    def _workloads(self, workers: int) -> Iterator[tuple[str, Workload]]:
        for name, row in ROWS.items():
            if row.workers == workers:
                is_decode = isinstance(row.workload, Decode)
                yield name, replace(row.workload, tokens=self._options.tokens) if is_decode else row.workload

    def _model(self, weights: str) -> Model:
        location = str(self._checkpoints.path(weights))
        return CheckpointResolver().describe(ServeOptions(location, context=_CONTEXT, kv_tokens=KV_TOKENS))

    @contextmanager
    def _serve(self, weights: str, workers: int) -> Iterator[Served]:
        location = str(self._checkpoints.path(weights))
        layout = Layout(workers, _THREADS)
        with serve(location, "auto", layout, _CONTEXT, KV_TOKENS, "tinygrad", self._options.device) as served:
            yield served

    @contextmanager
    def _empty_cache(self) -> Iterator[None]:
        """No kernel is compiled and no weight converted, and the user's own cache stays as it is."""
        home = self._options.work / "shardctl-home"
        shutil.rmtree(home, ignore_errors=True)  # a part that was killed leaves it
        os.environ["SHARDCTL_HOME"] = str(home)
        os.environ["CUDA_CACHE_PATH"] = str(home / "driver")
        try:
            yield
        finally:
            shutil.rmtree(home, ignore_errors=True)

    def _save(self) -> None:
        self._results.save(self._options.work / RESULTS)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it stops its clusters and empties its cache
    try:
        Part(parse_options(sys.argv[2:])).run(sys.argv[1])
    except (BenchmarkError, ShardctlError, OSError) as error:
        sys.exit(str(error))
