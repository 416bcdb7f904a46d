"""A run: which parts it has, in what order, and for how long each may go on."""

import hashlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from benchmarks.gpu.bundle import ROOT
from benchmarks.gpu.checkpoints import PEER_WEIGHTS
from benchmarks.gpu.figures import GpuResults, Outcome, load_results
from benchmarks.gpu.options import BESIDE_THE_BUILD, CHECKS, PARTS, Options, parse_options
from benchmarks.gpu.parts import RESULTS, WEIGHTS, command_for, misfit
from benchmarks.gpu.tables import markdown
from benchmarks.machine import describe_machine
from benchmarks.programs import note

_TABLE = "results.md"
_GRACE_SECONDS = 5
# The most of the budget that one part may take, so that one that hangs leaves time for the others.
_LONGEST_SHARE = 0.5


class Job:
    """A part's process, with those that it starts."""

    def __init__(self, command: list[str], log: Path) -> None:
        self._log = log
        self._started = time.monotonic()
        self._is_stopped = False
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )

    def finish(self, deadline: float) -> Outcome:
        try:
            status = self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return Outcome("out of time", time.monotonic() - self._started)
        finally:
            self.stop()
        seconds = time.monotonic() - self._started
        lines = self._log.read_text(errors="replace").strip().splitlines()
        last_line = lines[-1].replace("|", "/") if lines else ""
        if status:
            return Outcome("failed", seconds, f"{last_line} (status {status}; see {self._log})".lstrip())
        return Outcome("done", seconds, last_line if self._log.stem in CHECKS else "")

    def stop(self) -> None:
        if self._is_stopped:
            return
        self._is_stopped = True
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(self._process.pid, signal.SIGTERM)
            self._process.wait(_GRACE_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class Schedule:
    """The main checks run beside the build and the making of checkpoints. Whatever is timed runs alone."""

    def __init__(self, options: Options, command_for: Callable[[str], list[str]]) -> None:
        self._options = options
        self._command_for = command_for
        self._deadline = time.monotonic() + options.seconds
        self._path = options.work / RESULTS
        self._jobs = ExitStack()
        (options.work / "logs").mkdir(parents=True, exist_ok=True)
        self.results = self._earlier_results()

    def run(self) -> bool:
        """Return whether every part that was asked for is finished."""
        self.results.save(self._path)
        with ThreadPoolExecutor() as waiters, self._jobs:
            if not self._measure_card():
                return False
            parts = self._chosen_parts()
            timed = [part for part in parts if part not in CHECKS]
            background = {
                name: waiters.submit(self._start(name).finish, self._deadline) for name in self._preparations(timed)
            }
            for part in parts:
                if part in BESIDE_THE_BUILD:
                    self._run(part)
            for name, outcome in background.items():
                self._record(name, outcome.result())
            for part in parts:
                if part not in BESIDE_THE_BUILD:
                    self._run(part)
        return all(self.results.outcomes[part].is_final for part in parts)

    def _earlier_results(self) -> GpuResults:
        options = self._options
        setting: dict[str, str | int] = {
            "machine": describe_machine(),
            "device": options.device,
            "visible_cards": os.environ.get("CUDA_VISIBLE_DEVICES", ""),
            "source": _source_digest(),
            "llama_cpp": str(options.llama_cpp or "bundled"),
            "shape": options.shape,
            "repeats": options.repeats,
            "tokens": options.tokens,
        }
        earlier = load_results(self._path)
        if earlier and earlier.setting == setting:
            return earlier
        return self._afresh(setting)

    def _afresh(self, setting: dict[str, str | int]) -> GpuResults:
        if self._path.exists():
            kept = self._path.replace(self._path.with_stem(f"results-{self._path.stat().st_mtime_ns}"))
            note(f"The code, the card or the options have changed. The earlier results are in {kept}.")
        return GpuResults(setting)

    def _measure_card(self) -> bool:
        """Every run does, since the free memory changes. Return whether the engine works on it at all."""
        earlier = self.results.card
        self._run("card")
        card = self.results.card
        if earlier and card and earlier.name != card.name:
            outcome = self.results.outcomes["card"]
            self.results = self._afresh(self.results.setting)
            self.results.card = card
            self.results.outcomes["card"] = outcome
            self.results.save(self._path)
        return self.results.outcomes["card"].state == "done"

    def _chosen_parts(self) -> list[str]:
        done = {part for part, outcome in self.results.outcomes.items() if outcome.state == "done"}
        chosen = set(self._options.parts or set(PARTS) - done - {"profile"})
        chosen |= {f"llama-{PEER_WEIGHTS[WEIGHTS[part]]}" for part in chosen if part in WEIGHTS} - done
        if self._options.profile:
            chosen.add("profile")
        return [part for part in PARTS if part in chosen]

    def _preparations(self, timed: list[str]) -> list[str]:
        needs_peer = any(part.startswith("llama-") and not self._obstacle(part) for part in timed)
        return [name for name, is_needed in (("checkpoints", timed), ("build", needs_peer)) if is_needed]

    def _obstacle(self, part: str) -> Outcome | None:
        if time.monotonic() >= self._deadline:
            return Outcome("out of time", detail="It did not start.")
        if part in WEIGHTS and (reason := misfit(WEIGHTS[part], self._options, self.results)):
            return Outcome("does not fit", detail=reason)
        return None

    def _run(self, part: str) -> None:
        outcome = self._obstacle(part)
        if not outcome and part.startswith("llama-") and self.results.outcomes["build"].state != "done":
            outcome = Outcome("failed", detail="llama.cpp was not built.")
        if not outcome:
            limit = time.monotonic() + _LONGEST_SHARE * self._options.seconds
            outcome = self._start(part).finish(min(limit, self._deadline))
        self._record(part, outcome)

    def _start(self, part: str) -> Job:
        note(f"{part}: started")
        job = Job(self._command_for(part), self._options.work / "logs" / f"{part}.log")
        self._jobs.callback(job.stop)
        return job

    def _record(self, part: str, outcome: Outcome) -> None:
        self.results = load_results(self._path) or self.results  # with the part's figures
        self.results.outcomes[part] = outcome
        self.results.save(self._path)
        (self._options.work / _TABLE).write_text(markdown(self.results) + "\n", "utf-8")
        note(f"{part}: {outcome.state} after {outcome.seconds:.0f} s. {outcome.detail}".rstrip())


def _source_digest() -> str:
    digest = hashlib.sha256()
    for folder in ("broker", "client", "shared", "worker"):
        for file in sorted((ROOT / folder).rglob("*")):
            if file.suffix in (".py", ".cuh"):
                digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def main() -> None:
    arguments = sys.argv[1:]
    options = parse_options(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    schedule = Schedule(options, lambda part: command_for(part, options, arguments))
    try:
        is_finished = schedule.run()
    except KeyboardInterrupt:
        is_finished = False
    print(markdown(schedule.results))
    note(f"Saved in {options.work}, as {_TABLE} and {RESULTS}.")
    if not is_finished:
        sys.exit("Not every part is done. Another run goes on with those that are not.")


if __name__ == "__main__":
    main()
