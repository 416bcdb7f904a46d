"""`broker` and `worker`: the processes of a cluster across machines."""

import contextlib
import dataclasses
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from shardctl.cli.banner import print_broker_banner, print_pair_banner
from shardctl.cli.options import (
    BrokerOptions,
    HttpOptions,
    ListenOptions,
    LogLevel,
    ModelOptions,
    Supervised,
    WorkerOptions,
)
from shardctl.cli.own_key import standby_needs_keys
from shardctl.cli.terminal import say, say_error, start_logging
from shardctl.gateway_supervisor import GatewaySupervisor
from shardctl.shared.byte_sizes import parse_bytes
from shardctl.shared.errors import Failure, InvalidRequestError, ShardctlError, WorkerError
from shardctl.shared.net.address import Address
from shardctl.shared.net.keys import Key
from shardctl.shared.paths import state_folder
from shardctl.shared.protocol.messages import MAX_NAME_LENGTH
from shardctl.supervision import StartupReport, on_termination, report_startup, supervised_startup
from shardctl.worker_group import WorkerGroup

if TYPE_CHECKING:
    from shardctl.worker.engines.base import Device


def broker(
    model: ModelOptions,
    listen: ListenOptions,
    http: HttpOptions,
    min_workers: Annotated[int, typer.Option(min=1, help="Wait for this many workers before placing the model.")] = 1,
    capacity_wait: Annotated[
        float, typer.Option(min=0, help="Seconds that requests wait when the workers cannot hold the model.")
    ] = 30,
    step_timeout: Annotated[
        float, typer.Option(min=0.1, help="Seconds past its expected time at which a step counts as stuck.")
    ] = 10,
    export_key: Annotated[Path | None, typer.Option(help="Write the cluster key here, for --key-file.")] = None,
    no_require_key: Annotated[
        bool, typer.Option("--no-require-key", help="Forget an earlier --require-key on this port.")
    ] = False,
    standby_for: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Follow that broker, and take over when it is lost.")
    ] = None,
    no_standby: Annotated[
        bool, typer.Option("--no-standby", help="Forget the broker that this one was paired with on this port.")
    ] = False,
    private_state: Annotated[Path | None, typer.Option(hidden=True)] = None,
    log_level: LogLevel = "info",
    supervised: Supervised = False,
) -> None:
    """Start a broker. Without --model, it serves what it served last time on this port."""
    from shardctl.broker.auth.keyring import Keyring
    from shardctl.broker.core.settings import BrokerSettings
    from shardctl.broker.core.standby.election import Pairing
    from shardctl.broker.persistence.json_files import write_private
    from shardctl.broker.persistence.served_models import StateFile
    from shardctl.broker.server import BrokerServer

    start_logging(log_level)
    with supervised_startup(supervised):
        if model.model is None and model != ModelOptions():
            raise InvalidRequestError("The model options need --model.")
        serve_options = None if model.model is None else model.serve_options(model.model)
        address = Address(listen.host, listen.port)
        if listen.require_key and no_require_key:
            raise InvalidRequestError("Give --require-key or --no-require-key, not both.")
        folder = private_state if supervised else state_folder()
        state = StateFile(folder, listen.port) if folder else None
        require_key = listen.require_key
        if state and not (require_key or no_require_key or supervised):
            require_key = state.require_key
        needs_keys = require_key or export_key is not None or _is_exposed(listen, http)
        pairing = state.pairing if state and not no_standby else Pairing()
        if standby_for is not None:
            if no_standby or serve_options:
                raise InvalidRequestError(
                    "A standby serves the active broker's models, so it takes neither --model nor --no-standby."
                )
            active = Address.parse(standby_for)
            if str(active) not in (pairing.standby_for, pairing.partner, pairing.partner_name):
                pairing = Pairing(partner=str(active), standby_for=str(active))
            if standby_needs_keys(address, active, needs_keys) and not needs_keys:
                require_key = needs_keys = True
        keyring = Keyring(state_folder()) if needs_keys else None
        server = BrokerServer(
            address,
            BrokerSettings(min_workers=min_workers, capacity_wait=capacity_wait, step_timeout=step_timeout),
            keyring=keyring,
            state_folder=folder,
            pairing=pairing,
        )
        server.remember_require_key(require_key)
        gateway = None
        if listen.http:
            gateway = GatewaySupervisor(
                server.address,
                dataclasses.asdict(http),
                is_port_free=listen.port == 0,
                require_key=needs_keys,
                log_level=log_level,
            )
    key = keyring.key("cluster").reveal() if keyring else None
    if export_key:
        write_private(export_key, f"{key}\n".encode())
    on_termination(server.stop)
    if supervised:
        report_startup(StartupReport(port=server.address.port, needs_key=needs_keys))
    else:
        print_broker_banner(server.address, key, gateway.address if gateway else None, http)
        if pairing.partner:
            print_pair_banner(pairing.partner, has_model=serve_options is not None)
    sys.setswitchinterval(0.0002)  # or every socket call of the routing loop waits 5 ms for a thread that plans
    with contextlib.ExitStack() as stack:
        if gateway:
            stack.callback(gateway.stop)
        if keyring and listen.announce and not address.is_loopback:
            from shardctl.shared.net.discovery import announcing

            stack.enter_context(announcing(server.address, keyring.key("client")))
        server.run(serve_options, outlive_model=supervised)


def worker(
    broker: BrokerOptions,
    options: WorkerOptions,
    name: Annotated[str | None, typer.Option(help="Its name in the cluster; by default host and process id.")] = None,
    shared_by: Annotated[int, typer.Option(min=1, help="How many workers share this machine's cores and memory.")] = 1,
    slot: Annotated[int, typer.Option(hidden=True)] = 0,
    beside_gpus: Annotated[int, typer.Option(hidden=True)] = 0,
    report_failure: Annotated[bool, typer.Option("--report-failure", hidden=True)] = False,
    log_level: LogLevel = "info",
    supervised: Supervised = False,
) -> None:
    """Lend this machine to a broker. SIGTERM or Ctrl-C hands its shards over first; a second one does not wait."""
    start_logging(log_level)
    with supervised_startup(supervised):
        address = Address.parse(broker.broker) if broker.broker else None
        key = broker.read_key()
        memory = None if options.memory is None else parse_bytes(options.memory)
        if options.with_cpu and shared_by > 1:
            raise InvalidRequestError("--with-cpu lends the whole machine, so it does not go with --shared-by.")
        if not supervised and (gpus := options.gpus_to_combine(is_divided_by_hand=shared_by > 1)):
            flags = dataclasses.asdict(options) | {"with_cpu": None, "broker": broker.broker, "log_level": log_level}
            _run_worker_group(gpus, flags, key, name)

        from shardctl.worker import resources
        from shardctl.worker.engines import create_engine, workers_per_device
        from shardctl.worker.server import WorkerServer, WorkerSettings

        threads = options.threads or max(resources.cores_beside(beside_gpus) // shared_by, 1)
        notes: list[str] = []
        engine = create_engine(options.engine, options.device, threads, slot, notes.append if supervised else say)
        if memory is None and beside_gpus:
            memory = resources.memory_beside(beside_gpus)
        elif memory is None:
            memory = resources.memory_of(engine) // workers_per_device(engine, shared_by, options.device is not None)
        settings = WorkerSettings(name, threads, memory, options.mlx_distributed, is_overflow=beside_gpus > 0)
        server = WorkerServer(address, Key.parse(key) if key else None, engine, settings)

    def drain() -> None:
        server.drain()
        on_termination(server.stop)

    on_termination(drain)
    if supervised:
        report_startup(StartupReport(notes=tuple(notes)))
    exit_status = 0
    try:
        server.run()
    except ShardctlError as error:
        if report_failure:
            report_startup(StartupReport(failure=Failure.of(error)))
        else:
            say_error(error)
        exit_status = 1
    sys.stderr.flush()
    os._exit(exit_status)  # the interpreter cannot shut down around a thread that is inside compiled code


def _run_worker_group(gpus: list["Device"], flags: dict[str, object], key: str | None, name: str | None) -> NoReturn:
    """The first GPU's worker has the name. The others go on when one fails, and this process ends with the last."""
    from shardctl.worker.server import default_name

    name = default_name() if name is None else name
    stem = name[: MAX_NAME_LENGTH - len("-cpu")]
    names = [name, *(f"{stem}-{number}" for number in range(2, len(gpus) + 1))]
    group = WorkerGroup(flags | {"report_failure": True}, key)
    group.start(gpus, names, cpu_name=f"{stem}-cpu")
    on_termination(group.pass_signal_on)
    for note in group.notes:
        say(note)
    has_ended_well = group.wait(on_failure=lambda message: say_error(WorkerError(message)))
    raise typer.Exit(0 if has_ended_well else 1)


def _is_exposed(listen: ListenOptions, http: HttpOptions) -> bool:
    """Whether other machines can reach the broker or its gateway."""
    hosts = [listen.host]
    if listen.http and http.http_host:
        hosts.append(http.http_host)
    return not all(Address(host, 0).is_loopback for host in hosts)
