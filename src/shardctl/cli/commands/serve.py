"""`broker` and `worker`."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from shardctl.cli.commands.gateway import GatewaySupervisor, announce_gateway
from shardctl.cli.options import (
    BrokerOptions,
    HttpOptions,
    ListenOptions,
    LogLevel,
    ModelOptions,
    Supervised,
    WorkerOptions,
)
from shardctl.cli.terminal import say, say_error, start_logging, stderr
from shardctl.shared.byte_sizes import parse_bytes
from shardctl.shared.errors import InvalidRequestError, ShardctlError
from shardctl.shared.net.address import DEFAULT_ADDRESS, Address
from shardctl.shared.net.keys import Key
from shardctl.shared.paths import state_folder
from shardctl.supervision import StartupReport, report_startup, supervised_startup


def broker(
    model: ModelOptions,
    listen: ListenOptions,
    http: HttpOptions,
    min_workers: Annotated[int, typer.Option(min=1, help="Wait for so many before placing the model.")] = 1,
    capacity_wait: Annotated[
        float, typer.Option(min=0, help="Seconds that requests wait when the workers cannot hold the model.")
    ] = 30,
    step_timeout: Annotated[
        float, typer.Option(min=0.1, help="Seconds past its expected time at which a step counts as stuck.")
    ] = 10,
    export_key: Annotated[Path | None, typer.Option(help="Write the cluster key here, for --key-file.")] = None,
    log_level: LogLevel = "info",
    supervised: Supervised = False,
) -> None:
    """Start a broker. Without --model, it serves what it served last time on this port."""
    from shardctl.broker.auth.keyring import Keyring
    from shardctl.broker.core.settings import BrokerSettings
    from shardctl.broker.persistence.json_files import write_private
    from shardctl.broker.server import BrokerServer

    start_logging(log_level)
    with supervised_startup(supervised):
        if model.model is None and model != ModelOptions():
            raise InvalidRequestError("The model options need --model.")
        order = None if model.model is None else model.order(model.model)
        address = Address(listen.host, listen.port)
        is_exposed = not address.is_loopback or (
            listen.http and not Address(http.http_host or listen.host, 0).is_loopback
        )
        keyring = Keyring(state_folder()) if listen.require_key or export_key or is_exposed else None
        server = BrokerServer(
            address,
            BrokerSettings(min_workers=min_workers, capacity_wait=capacity_wait, step_timeout=step_timeout),
            keyring=keyring,
            state_folder=None if supervised else state_folder(),
        )
        gateway = (
            GatewaySupervisor(server.address, not listen.port, http, bool(keyring), log_level) if listen.http else None
        )
    key = keyring.key("cluster").reveal() if keyring else None
    if export_key:
        write_private(export_key, f"{key}\n".encode())
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, lambda *_: server.stop())
    if supervised:
        report_startup(StartupReport(server.address.port, gateway.address.port if gateway else None, bool(keyring)))
    else:
        announce(server.address, key, gateway.address if gateway else None, http)
    sys.setswitchinterval(0.0002)  # or every socket call of the routing loop waits 5 ms for a thread that plans
    with contextlib.ExitStack() as stack:
        if keyring and listen.announce and not address.is_loopback:
            from shardctl.shared.net.discovery import announcing

            stack.enter_context(announcing(server.address, keyring.key("client")))
        server.run(order, outlive_model=supervised)


def worker(
    broker: BrokerOptions,
    options: WorkerOptions,
    name: Annotated[str | None, typer.Option(help="Its name in the cluster; by default host and process id.")] = None,
    shared_by: Annotated[int, typer.Option(min=1, help="How many workers share this machine's cores and memory.")] = 1,
    slot: Annotated[int, typer.Option(hidden=True)] = 0,
    log_level: LogLevel = "info",
    supervised: Supervised = False,
) -> None:
    """Lend this machine to a broker. SIGTERM or Ctrl-C hands its shards over first; a second one does not wait."""
    start_logging(log_level)
    with supervised_startup(supervised):
        address, key = Address.parse(broker.broker) if broker.broker else None, broker.read_key()
        memory = None if options.memory is None else parse_bytes(options.memory)

        from shardctl.worker import resources
        from shardctl.worker.engines import create_engine, sharing
        from shardctl.worker.server import Offer, WorkerServer

        threads = options.threads or max(resources.usable_cores() // shared_by, 1)
        engine = create_engine(options.engine, options.device, threads, slot)
        if memory is None:
            memory = resources.memory_of(engine) // sharing(engine, shared_by, options.device is not None)
        offer = Offer(name, threads, memory, options.mlx_distributed)
        server = WorkerServer(address, Key.parse(key) if key else None, engine, offer)

    def leave(*_: object) -> None:
        server.drain()
        for ending in (signal.SIGINT, signal.SIGTERM):
            signal.signal(ending, lambda *_: server.stop())

    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, leave)
    if supervised:
        report_startup(StartupReport())
    status = 0
    try:
        server.run()
    except ShardctlError as error:
        say_error(error)
        status = 1
    sys.stderr.flush()
    os._exit(status)  # the interpreter cannot shut down around a thread that is inside compiled code


def announce(address: Address, key: str | None, gateway: Address | None, http: HttpOptions) -> None:
    """Say how to join. The key is shown only on a terminal, since anything else may be a log."""
    reachable = address.for_remote_clients
    where = "" if str(reachable) == DEFAULT_ADDRESS else f" --broker {reachable}"
    cluster_key = f" --key {key if stderr.file.isatty() else 'CLUSTER_KEY'}" if key else ""
    say(f"The broker is listening on {address}.")
    say(f"  Add a worker:   shardctl worker{where}{cluster_key}")
    say(f"  Ask something:  shardctl chat{where}{' --key CLIENT_KEY' if key else ''}")
    if gateway:
        announce_gateway(gateway, http)
    if key:
        say("`shardctl keys` on this machine shows the keys.")
    if not address.is_loopback:
        say("On the same network, the key alone finds this broker, unless it has --no-announce.")
