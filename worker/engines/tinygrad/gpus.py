"""The machine's GPUs as their drivers report them, numbered as tinygrad numbers them."""

import os
import platform
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_NVIDIA_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,memory.free,name", "--format=csv,noheader,nounits")
_NVIDIA_SECONDS = 20
# On the PCI bus.
_NVIDIA_ID = "0x10de"
_DISPLAY_CLASS = "0x03"


@dataclass(frozen=True)
class Gpu:
    """A GPU as its driver reports it."""

    name: str  # as `--device` takes it
    description: str
    free_bytes: int | None  # None if the driver does not say


def find_gpus(root: Path = Path("/")) -> list[Gpu]:
    return [*_nvidia(), *_amd(root), *_apple()]


def nvidia_driver_problem(root: Path = Path("/")) -> str | None:
    """Why `find_gpus` lists no NVIDIA card, if the machine has one all the same."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # it is hidden on purpose
        return None
    slots = [vendor.parent for vendor in root.glob("sys/bus/pci/devices/*/vendor") if _text_of(vendor) == _NVIDIA_ID]
    is_on_the_bus = any(_text_of(slot / "class").startswith(_DISPLAY_CLASS) for slot in slots)
    if not is_on_the_bus and platform.system() == "Linux":
        return None
    try:
        _ask_nvidia()
    except subprocess.CalledProcessError as error:
        said = " ".join(f"{error.stdout} {error.stderr}".split())
        return f"NVIDIA's driver does not work. Restart the machine, or install the driver again. nvidia-smi: {said}"
    except subprocess.TimeoutExpired:
        return "NVIDIA's driver does not answer. Restart the machine."
    except OSError:
        if is_on_the_bus:
            return "NVIDIA's driver is not installed. Install it, or start the container with --gpus all."
    return None


def _ask_nvidia() -> str:
    return subprocess.run(_NVIDIA_QUERY, capture_output=True, text=True, timeout=_NVIDIA_SECONDS, check=True).stdout


def _nvidia() -> Iterator[Gpu]:
    try:
        answer = _ask_nvidia()
    except (OSError, subprocess.SubprocessError):
        return
    lines = [line.split(", ", 3) for line in answer.splitlines()]
    cards = [fields for fields in lines if len(fields) == 4]
    for number, (_, _, mebibytes, model) in enumerate(_visible(cards)):
        yield Gpu(f"CUDA:{number}", model, int(mebibytes) << 20 if mebibytes.isdigit() else None)


def _visible(cards: list[list[str]]) -> Iterator[list[str]]:
    """As CUDA reads its variable: indices or the beginnings of UUIDs, up to the first that names no card."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is None:
        yield from cards
        return
    for entry in map(str.strip, wanted.split(",")):
        named = [card for card in cards if card[0] == entry or (entry.startswith("GPU-") and card[1].startswith(entry))]
        if len(named) != 1:
            return
        yield named[0]


def _amd(root: Path) -> Iterator[Gpu]:
    nodes = sorted(root.glob("sys/devices/virtual/kfd/kfd/topology/nodes/[0-9]*"), key=lambda node: int(node.name))
    # Processors are nodes too, with an id of 0. A container cannot read the ids of the GPUs that it was not given.
    for number, node in enumerate(node for node in nodes if _number_in(node / "gpu_id")):
        words = _text_of(node / "properties").split()
        properties = dict(zip(words[::2], words[1::2], strict=False))
        card = root / f"sys/class/drm/renderD{properties.get('drm_render_minor')}/device"
        total, used = (_number_in(card / f"mem_info_vram_{which}") for which in ("total", "used"))
        free = None if total is None or used is None else total - used
        yield Gpu(f"AMD:{number}", _text_of(card / "product_name") or "AMD GPU", free)


def _apple() -> Iterator[Gpu]:
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        yield Gpu("METAL", "Apple GPU", None)


def _text_of(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""


def _number_in(path: Path) -> int | None:
    text = _text_of(path)
    return int(text) if text.isdigit() else None
