"""The results as Markdown."""

import statistics
from collections.abc import Iterator

from benchmarks.gpu.checkpoints import PEER_WEIGHTS, TITLES
from benchmarks.gpu.figures import ROWS, Card, GpuResults, KernelTime, peer_row
from benchmarks.results import spread
from benchmarks.rows import Decode
from benchmarks.tables import table


def markdown(results: GpuResults) -> str:
    sections = [f"{_describe(results.card)}, beside {results.setting['machine']}. Shape: {results.setting['shape']}."]
    outcomes = [[part, each.state, f"{each.seconds:.0f}", each.detail] for part, each in results.outcomes.items()]
    sections.append(table(["Part", "Outcome", "Seconds", "Detail"], outcomes))
    if speeds := list(_speed_lines(results)):
        heads = ["Workload", "Weights", "shardctl, tokens/s", "llama.cpp, tokens/s", "Ratio", "Target"]
        sections.append(table([*heads, "Share of the copy bandwidth, %"], speeds))
        sections.append("A speed is a median, with the lowest and highest repeat. Beside MLX's, llama.cpp runs Q4_K_M.")
    if results.starts:
        starts = [
            [TITLES[weights], *(f"{seconds[kind]:.1f}" if kind in seconds else "" for kind in ("cold", "warm"))]
            for weights, seconds in results.starts.items()
        ]
        sections.append(table(["Weights", "Cold start, s", "Warm start, s"], starts))
    for weights, steps in results.profiles.items():
        for step, kernels in steps.items():
            sections += [f"{step}, {TITLES[weights]}:", _profile_table(kernels)]
    return "\n\n".join(sections)


def _describe(card: Card | None) -> str:
    return f"{card.name}, which copies at {card.copy_bandwidth / 1e9:.0f} GB/s" if card else "An unknown device"


def _speed_lines(results: GpuResults) -> Iterator[list[str]]:
    for weights, title in TITLES.items():
        for name, row in ROWS.items():
            ours = results.ours.get(weights, {}).get(name)
            theirs = results.peer.get(PEER_WEIGHTS[weights], {}).get(peer_row(name))
            if not ours:
                continue
            speed = statistics.median(ours)
            beside = ["", "", f"{row.target}"]
            if theirs:
                ratio = speed / statistics.median(theirs)
                verdict = "met" if ratio >= row.target else "missed"
                beside = [spread(theirs, 1), f"{ratio:.2f}", f"{row.target}, {verdict}"]
            share = ""
            if results.card and isinstance(row.workload, Decode):
                steps = speed / row.workload.streams
                share = f"{100 * steps * results.streamed_bytes[weights] / results.card.copy_bandwidth:.0f}"
            yield [row.title, title, spread(ours, 1), *beside, share]


def _profile_table(kernels: list[KernelTime]) -> str:
    total = KernelTime(
        name="All",
        launches=sum(kernel.launches for kernel in kernels),
        seconds=sum(kernel.seconds for kernel in kernels),
        weight_bytes=sum(kernel.weight_bytes for kernel in kernels),
    )
    lines = [
        [
            kernel.name,
            str(kernel.launches),
            f"{1e6 * kernel.seconds / kernel.launches:.1f}",
            f"{1e3 * kernel.seconds:.3f}",
            f"{100 * kernel.seconds / total.seconds:.1f}",
            f"{kernel.weight_bytes / kernel.launches / 1e6:.2f}",
            f"{kernel.weight_bytes / kernel.seconds / 1e9:.1f}",
        ]
        for kernel in [*kernels, total]
    ]
    return table(["Kernel", "Launches", "Each, µs", "All, ms", "Share, %", "Weights of each, MB", "GB/s"], lines)
