"""Timings on the device itself: its copy bandwidth, and each kernel of a step."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import numpy as np
from msgspec.structs import replace
from tinygrad import Device, UOp
from tinygrad.engine.realize import run_linear
from tinygrad.uop.ops import Ops

from benchmarks.gpu.figures import Card, KernelTime
from benchmarks.rows import Prefill
from shardctl.shared.models.spec import Model, ShardSpec
from shardctl.shared.protocol.steps import Sampling, Span
from shardctl.worker.core.shard import SampleTask, StepInputs
from shardctl.worker.engines import create_engine, devices_of
from shardctl.worker.engines.common.timing import rate
from shardctl.worker.engines.tinygrad.language import WORD, Array, DeviceProgram, Scratch
from shardctl.worker.engines.tinygrad.language.program import Launch, enqueue
from shardctl.worker.engines.tinygrad.memory import WORD_BYTES, upload
from shardctl.worker.weights.checkpoint import Checkpoint

_COPIED_BYTES = 1 << 29  # several times any card's cache
_COPIES = 8
# A graph of fewer would mostly time its own launch.
_LEAST_LAUNCHES = 128


def measure_card(device: str) -> Card:
    engine = create_engine("tinygrad", device, 1)
    free_bytes = engine.memory_bytes
    names = {each.name: each.description for each in devices_of("tinygrad")}
    drawn = np.random.default_rng(0).integers(1 << 32, size=1 << 20, dtype=np.uint32)  # a card may compress zeros
    words = np.resize(drawn, _COPIED_BYTES // WORD_BYTES)
    source, target = (upload(engine.device, WORD, words).buffer for _ in range(2))
    copies = UOp(Ops.LINEAR, src=(source.copy_to_device(source.device).call(target, source),) * _COPIES)
    seconds = _seconds(lambda: run_linear(copies, jit=True), engine.device)
    return Card(names.get(engine.device, engine.device), free_bytes, 2 * _COPIES * _COPIED_BYTES / seconds)


def profile(model: Model, device: str) -> Iterator[tuple[str, list[KernelTime]]]:
    """A prompt in one step, and the token that follows it. The slowest kernels come first."""
    engine = create_engine("tinygrad", device, 1)
    length = Prefill().tokens
    limits = replace(engine.support.limits, step_tokens=length)
    spec = ShardSpec(model, 0, model.architecture.layer_count, limits=limits)
    shard = engine.load(spec, Checkpoint(model.source, lambda _: None), lambda _: None, None)
    try:
        for title, span in (f"A step of {length} tokens", Span(0, 0, length)), ("A decode step", Span(0, length, 1)):
            tokens = np.arange(100, 100 + span.count, dtype=np.int32)
            task = SampleTask(span.count - 1, span.start + span.count, Sampling(temperature=0))
            with mock.patch.object(
                DeviceProgram, "__call__", autospec=True, side_effect=DeviceProgram.__call__
            ) as calls:
                shard.step(StepInputs([span], tokens, sample_tasks=[task]))
            launches = [launch for call in calls.call_args_list for launch in call.args[0].launches]
            yield title, sorted(_time_kernels(launches, engine.device), key=lambda kernel: -kernel.seconds)
    finally:
        shard.close()


def _time_kernels(step: Sequence[Launch], device: str) -> Iterator[KernelTime]:
    """A kernel's launches are timed together. Each has its layer's weights, so the card's cache cannot hold them."""
    weights = _weights(step)
    last_places = {launch.kernel: place for place, launch in enumerate(step)}
    for place, launch in enumerate(step):
        enqueue(launch)  # the step goes along, so that each kernel finds its own inputs in the scratch memory
        if last_places[launch.kernel] == place:
            own = [_with_weights_of(each, launch, weights) for each in step if each.kernel is launch.kernel]
            name = launch.kernel.arg.name.removeprefix("shard").lstrip("_")
            words = sum(buffer.max_numel() for each in own for buffer in each.buffers if buffer in weights)
            yield KernelTime(name, len(own), _time_together(own, device), words * WORD_BYTES)


def _with_weights_of(earlier: Launch, last: Launch, weights: set[UOp]) -> Launch:
    """The earlier launch's own inputs have been overwritten since, and might send it out of bounds."""
    pairs = zip(earlier.buffers, last.buffers, strict=True)
    return Launch(last.kernel, [own if own in weights else other for own, other in pairs])


def _weights(step: Sequence[Launch]) -> set[UOp]:
    """The buffers that one launch reads, and none writes."""
    uses = Counter(buffer for launch in step for buffer in launch.buffers)
    written = {launch.buffers[slot] for launch in step for slot in launch.kernel.arg.outs}
    return {buffer for buffer, count in uses.items() if count == 1} - written


def _time_together(launches: list[Launch], device: str) -> float:
    repeats = 1 if device == "CPU" else -(-_LEAST_LAUNCHES // len(launches))

    def record() -> list[Array]:
        for launch in launches * repeats:
            enqueue(launch)
        return []

    return _seconds(DeviceProgram(record, Scratch()), device) / repeats


def _seconds(launch: Callable[[], None], device: str) -> float:
    def run() -> None:
        launch()
        Device[device].synchronize()

    return 1 / rate(run, 1)
