"""`doctor`: what this machine can run."""

import json
import platform
import shutil
from typing import Any

from rich.console import Console

import shardctl
from shardctl.cli.options import JsonFlag
from shardctl.cli.terminal import plain_table, start_logging
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import ShardctlError
from shardctl.shared.paths import cache_folder


def doctor(as_json: JsonFlag = False) -> None:
    """Show which engines and devices work on this machine, and how to get the rest."""
    from shardctl.worker import resources
    from shardctl.worker.engines import ENGINES, create_engine

    start_logging("off")
    cache = cache_folder()
    nearest_existing = next(path for path in (cache, *cache.parents) if path.exists())
    chosen = create_engine("auto", None, 1)
    report: dict[str, Any] = {
        "version": shardctl.__version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cores": resources.usable_cores(),
        "memory_bytes": resources.usable_memory(),
        "cache": str(cache),
        "disk_bytes": shutil.disk_usage(nearest_existing).free,
        "devices": [finding for engine in ENGINES for finding in _probe_devices(engine)],
        "auto": {"engine": chosen.name, "device": chosen.device},
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report)


def _probe_devices(name: str) -> list[dict[str, Any]]:
    """Try an engine on each of its devices. Making an engine computes something, so no problem means that it works."""
    from shardctl.worker import resources
    from shardctl.worker.engines import create_engine, devices_of, unreachable_cards
    from shardctl.worker.engines.base import Device

    blank: dict[str, Any] = {
        "engine": name,
        "device": None,
        "description": None,
        "is_accelerator": False,
        "memory_bytes": None,
    }

    def about(device: Device, problem: str | None) -> dict[str, Any]:
        return blank | {
            "device": device.name,
            "description": device.description,
            "is_accelerator": device.is_accelerator,
            "problem": problem,
        }

    findings = [about(card, problem) for card, problem in unreachable_cards() if card.engine == name]
    try:
        devices = devices_of(name)
    except ShardctlError as error:
        return findings or [blank | {"problem": str(error)}]
    for device in devices:
        finding = about(device, None)
        try:
            finding["memory_bytes"] = resources.memory_of(create_engine(name, device.name, 1))
        except ShardctlError as error:
            finding["problem"] = str(error)
        findings.append(finding)
    return findings


def _print_report(report: dict[str, Any]) -> None:
    from shardctl.worker.engines import accelerators_of

    console = Console(highlight=False, markup=False)
    console.print(
        f"shardctl {report['version']} on Python {report['python']}, {report['system']}: {report['cores']} cores, "
        f"{format_bytes(report['memory_bytes'])} of usable memory.\n"
        f"Weights go to {report['cache']}, which has {format_bytes(report['disk_bytes'])} free.\n",
        soft_wrap=True,
    )
    rows = [_row(finding) for finding in report["devices"]]
    console.print(plain_table(("engine", "device", "usable", "memory", ""), rows))
    auto = report["auto"]
    console.print(f"\n`shardctl worker` uses the {auto['engine']} engine on {auto['device']}.")
    usable = [finding for finding in report["devices"] if not finding["problem"]]
    gpus = [finding for finding in usable if finding["engine"] == auto["engine"] and finding["is_accelerator"]]
    if any(gpu.has_own_memory for gpu in accelerators_of(auto["engine"])):
        each = "its other GPUs, and " if len(gpus) > 1 else ""
        console.print(f"It adds {each}the processor for the layers that find no room, unless it is given --no-cpu.")
    elif len(gpus) > 1:
        console.print("A worker drives one GPU. To use them all, start one for each:")
        for gpu in gpus:
            console.print(f"  shardctl worker --engine {gpu['engine']} --device {gpu['device']}")


def _row(finding: dict[str, Any]) -> tuple[str, ...]:
    if finding["problem"]:
        return finding["engine"], finding["device"] or "", "no", "", finding["problem"]
    return finding["engine"], finding["device"], "yes", format_bytes(finding["memory_bytes"]), finding["description"]
