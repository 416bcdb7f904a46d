"""`doctor`."""

import json
import platform
import shutil
from typing import Any

from rich.console import Console

import shardctl
from shardctl.cli.options import JsonFlag
from shardctl.cli.terminal import start_logging
from shardctl.cli.views import plain_table
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import ShardctlError
from shardctl.shared.paths import cache_folder


def doctor(as_json: JsonFlag = False) -> None:
    """Show which engines and devices work on this machine, and how to get the rest."""
    from shardctl.worker import resources
    from shardctl.worker.engines import ENGINES, create_engine

    start_logging("off")
    cache, chosen = cache_folder(), create_engine("auto", None, 1)
    report: dict[str, Any] = {
        "version": shardctl.__version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cores": resources.usable_cores(),
        "memory_bytes": resources.usable_memory(),
        "cache": str(cache),
        "disk_bytes": shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free,
        "devices": [finding for engine in ENGINES for finding in _examine(engine)],
        "auto": {"engine": chosen.name, "device": chosen.device},
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)


def _examine(name: str) -> list[dict[str, Any]]:
    """Making an engine computes something on its device, so what is listed without a problem has worked."""
    from shardctl.worker import resources
    from shardctl.worker.engines import create_engine, devices_of

    blank: dict[str, Any] = {
        "engine": name,
        "device": None,
        "description": None,
        "is_accelerator": False,
        "memory_bytes": None,
    }
    try:
        devices = devices_of(name)
    except ShardctlError as error:
        return [blank | {"problem": str(error)}]
    findings = []
    for device in devices:
        finding = blank | {"device": device.name, "description": device.description, "problem": None}
        finding["is_accelerator"] = device.is_accelerator
        try:
            finding["memory_bytes"] = resources.memory_of(create_engine(name, device.name, 1))
        except ShardctlError as error:
            finding["problem"] = str(error)
        findings.append(finding)
    return findings


def _show(report: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False)
    console.print(
        f"shardctl {report['version']} on Python {report['python']}, {report['system']}: {report['cores']} cores, "
        f"{format_bytes(report['memory_bytes'])} of usable memory.\n"
        f"Weights go to {report['cache']}, which has {format_bytes(report['disk_bytes'])} free.\n",
        soft_wrap=True,
    )
    rows = [
        (d["engine"], d["device"] or "", "no", "", d["problem"])
        if d["problem"]
        else (d["engine"], d["device"], "yes", format_bytes(d["memory_bytes"]), d["description"])
        for d in report["devices"]
    ]
    console.print(plain_table(("engine", "device", "usable", "memory", ""), rows))
    auto = report["auto"]
    console.print(f"\n`shardctl worker` uses the {auto['engine']} engine on {auto['device']}.")
    gpus = [d for d in report["devices"] if d["engine"] == auto["engine"] and d["is_accelerator"] and not d["problem"]]
    if len(gpus) > 1:
        console.print("A worker drives one GPU. To use them all, start one for each:")
        for gpu in gpus:
            console.print(f"  shardctl worker --engine {gpu['engine']} --device {gpu['device']}")
