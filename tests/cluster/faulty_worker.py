"""`shardctl worker`, with an engine that misbehaves while the file named by FAULT_FILE says so."""

import contextlib
import os
import time
from pathlib import Path

from shardctl.cli import main
from shardctl.worker.engines.cpu.engine import CpuEngine

PAST_THE_TENTH_TOKEN = 53 + 10


def fault():
    path = Path(os.environ["FAULT_FILE"])
    return path.read_text() if path.exists() else ""


def wait_while(kind):
    while fault() == kind:
        Path(os.environ["FAULT_FILE"] + ".waiting").touch()
        time.sleep(0.01)


class FaultyShard:
    def __init__(self, shard):
        self._shard = shard

    def __getattr__(self, name):
        return getattr(self._shard, name)

    def step(self, inputs):
        if fault() == "raise":
            raise RuntimeError("the device fell off the bus")
        wait_while("hang")
        if inputs.spans:
            wait_while(f"hang from {inputs.spans[0].start}")
        with contextlib.suppress(FileNotFoundError):
            seconds = float(Path(os.environ["FAULT_FILE"]).with_name("linger").read_text() or 0.2)
            time.sleep(seconds * (inputs.spans[0].start >= PAST_THE_TENTH_TOKEN))
        return self._shard.step(inputs)


def load(engine, *arguments, real_load=CpuEngine.load):
    wait_while("slow load")
    return FaultyShard(real_load(engine, *arguments))


if __name__ == "__main__":
    CpuEngine.load = load
    main()
