"""A broker and some workers as processes on this machine."""

import os
import tempfile
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec

from shardctl.gateway_supervisor import GatewaySupervisor
from shardctl.shared.errors import BrokerError, InvalidRequestError, WorkerError
from shardctl.shared.models.dtypes import Dtype
from shardctl.shared.net.address import Address
from shardctl.shared.paths import state_folder
from shardctl.shared.protocol.options import Objective, ServeOptions
from shardctl.supervision import ChildProcess
from shardctl.worker_group import WorkerGroup, gpus_with_own_memory

if TYPE_CHECKING:
    from shardctl.worker.engines.base import Device

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# Nobody else is going to join a private cluster, so there is little point in waiting for capacity.
_PRIVATE_CAPACITY_WAIT = 3


class LocalCluster:
    """A broker and its workers, as child processes on this machine, with the model split over all the workers.

    It starts at once; `Client.wait_ready` waits for the model to load. The workers share the machine's cores and
    memory equally, unless `threads` and `memory` (such as "8GB") say what each has. They are dealt out over its GPUs,
    unless `device` names one. `http` is True, or the HTTP options of `shardctl up` by name. The processes end with
    `close`, or when this process does.

    With `with_cpu`, a machine whose GPUs have memory of their own gets a worker for each and one for the processor,
    in place of `workers`. The planner then divides the model.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        workers: int = 2,
        *,
        revision: str | None = None,
        dtype: Dtype | Literal["auto"] = "auto",
        context: int | None = None,
        kv_tokens: int | None = None,
        stages: int | None = None,
        tensor_parallel: int | None = None,
        replicas: int | None = None,
        optimize: Objective = "latency",
        draft: str | os.PathLike[str] = "auto",
        mmproj: str | os.PathLike[str] = "auto",
        adapter: str | os.PathLike[str] | None = None,
        engine: str = "auto",
        device: str | None = None,
        threads: int | None = None,
        memory: int | str | None = None,
        mlx_distributed: bool = False,
        with_cpu: bool = False,
        host: str = "127.0.0.1",
        port: int = 0,
        require_key: bool = False,
        http: bool | Mapping[str, Any] = False,
        announce: bool = True,
        log_level: Literal["debug", "info", "warning", "off"] = "off",
    ) -> None:
        for name, count in (("workers", workers), ("threads", threads)):
            if count is not None and count < 1:
                raise InvalidRequestError(f"{name} must be at least 1, not {count}.")
        options = ServeOptions(
            name=os.fspath(model),
            revision=revision,
            dtype=dtype,
            context=context,
            kv_tokens=kv_tokens,
            stages=stages,
            tensor_parallel=tensor_parallel,
            replicas=replicas,
            optimize=optimize,
            draft=os.fspath(draft),
            mmproj=os.fspath(mmproj),
            adapter=None if adapter is None else os.fspath(adapter),
        )
        options.check()
        gpus = gpus_with_own_memory(engine, device) if with_cpu else []
        model_flags = msgspec.structs.asdict(options if gpus else _split_over(options, workers))
        model_flags["model"] = model_flags.pop("name")
        del model_flags["names"]  # only `load` gives any
        http_flags = {} if isinstance(http, bool) else http
        self.key: str | None = None
        """The cluster key, if the broker asks for one."""
        self.url: str | None = None
        """The gateway's URL, if `http` asks for one."""
        self.notes: list[str] = []
        """A sentence on each GPU that cannot be used, with the remedy."""
        self._children: list[ChildProcess] = []  # the broker, and then the workers
        self._gateway: GatewaySupervisor | None = None  # not the broker's child, so that its streams outlive that
        self._state = tempfile.TemporaryDirectory(prefix="shardctl-")  # what a restarted broker is to serve
        is_http_exposed = not Address(http_flags.get("http_host") or host, 0).is_loopback
        try:
            self._broker_flags = {
                **model_flags,
                "host": host,
                "port": port,
                "min_workers": len(gpus) + 1 if gpus else workers,
                "capacity_wait": None if port else _PRIVATE_CAPACITY_WAIT,
                "require_key": require_key or is_http_exposed,
                "no_announce": not announce,
                "no_http": True,
                "private_state": self._state.name,
                "log_level": log_level,
            }
            broker = ChildProcess(name="broker", command="broker", options=self._broker_flags)
            self._children.append(broker)
            report = broker.wait_until_started(BrokerError)
            self.address = str(Address(host, report.port).for_local_clients)
            self._broker_flags["port"] = report.port  # even if it was picked freely, a restart keeps it
            if report.needs_key:
                from shardctl.broker.auth.keyring import Keyring

                self.key = Keyring(state_folder()).key("cluster").reveal()
            worker_flags = {
                "broker": self.address,
                "engine": engine,
                "device": device,
                "threads": threads,
                "memory": memory,
                "mlx_distributed": mlx_distributed,
                "log_level": log_level,
            }
            starting = []
            if gpus:
                self._start_group(gpus, worker_flags)
            else:
                starting = [self._spawn_worker(slot, worker_flags | {"shared_by": workers}) for slot in range(workers)]
            if http:
                self._gateway = GatewaySupervisor(
                    Address(host, report.port),
                    http_flags,
                    is_port_free=port == 0,
                    require_key=report.needs_key,
                    log_level=log_level,
                )
                scheme = "https" if http_flags.get("tls_cert") else "http"
                self.url = f"{scheme}://{self._gateway.address.for_local_clients}"
            notes = [note for child in starting for note in child.wait_until_started(WorkerError).notes]
            self.notes += dict.fromkeys(notes)
        except BaseException:
            self.close()
            raise

    def _spawn_worker(self, slot: int, flags: Mapping[str, object]) -> ChildProcess:
        name = f"worker-{slot + 1}"
        flags = {**flags, "name": name, "slot": slot}
        self._children.append(ChildProcess(name=f"process of {name}", command="worker", options=flags, key=self.key))
        return self._children[-1]

    def _start_group(self, gpus: list["Device"], flags: Mapping[str, object]) -> None:
        group = WorkerGroup(flags, self.key)
        try:
            group.start(gpus, [f"worker-{number + 1}" for number in range(len(gpus))], cpu_name="worker-cpu")
        finally:
            self._children += group.children
        self.notes += group.notes
        if len(group.children) < len(gpus) + 1:  # the broker would wait for the others for ever
            self._broker_flags["min_workers"] = len(group.children)
            self.restart_broker()

    @property
    def broker_pid(self) -> int:
        return self._children[0].pid

    @property
    def worker_pids(self) -> list[int]:
        """The process ids of worker-1, worker-2 and so on, and last that of any worker-cpu."""
        return [child.pid for child in self._children[1:]]

    def check(self) -> None:
        """Raise if one of the processes has exited."""
        broker, *workers = self._children
        if broker.exit_message:
            raise BrokerError(broker.exit_message)
        for worker in workers:
            if worker.exit_message:
                raise WorkerError(worker.exit_message)

    def restart_broker(self) -> None:
        """Start the broker again, with the same address and models. The workers and their shards stay."""
        self._children[0].stop(0)
        self._children[0] = ChildProcess(name="broker", command="broker", options=self._broker_flags)
        self._children[0].wait_until_started(BrokerError)

    def close(self) -> None:
        if self._gateway:
            self._gateway.stop()
        for child in self._children:
            child.kill()
        for child in self._children:
            child.wait()
        self._state.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _split_over(options: ServeOptions, workers: int) -> ServeOptions:
    """Unless the number of stages is given, choose the one that uses every worker."""
    workers_per_stage = (options.tensor_parallel or 1) * (options.replicas or 1)
    if workers_per_stage > workers:
        raise InvalidRequestError(
            f"That many ranks and replicas need {workers_per_stage} workers, and there are {workers}."
        )
    return msgspec.structs.replace(options, stages=options.stages or workers // workers_per_stage)
