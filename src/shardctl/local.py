"""A broker and some workers as processes on this machine."""

import os
from collections.abc import Mapping
from typing import Any, Literal, Self

import msgspec

from shardctl.shared.errors import BrokerError, InvalidRequestError, WorkerError
from shardctl.shared.models.spec import Dtype
from shardctl.shared.net.address import Address
from shardctl.shared.paths import state_folder
from shardctl.shared.protocol.options import Objective, ServeOptions
from shardctl.supervision import ChildProcess

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# Nobody else is going to join a private cluster, so there is little point in waiting for capacity.
_PRIVATE_CAPACITY_WAIT = 3


class LocalCluster:
    """Starts at once, and splits the model over all its workers. `Client.wait_ready` waits for it to load.

    The workers share the machine's cores and memory equally, unless `threads` and `memory` (such as "8GB") say what
    each has, and take turns at its GPUs unless `device` names one. The processes end with `close`, or with this one.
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
        engine: str = "auto",
        device: str | None = None,
        threads: int | None = None,
        memory: int | str | None = None,
        mlx_distributed: bool = False,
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
        order = ServeOptions(
            os.fspath(model), revision, dtype, context, kv_tokens, stages, tensor_parallel, replicas, optimize
        )
        order.check()
        if (in_a_stage := (tensor_parallel or 1) * (replicas or 1)) > workers:
            raise InvalidRequestError(
                f"That many ranks and replicas need {in_a_stage} workers, and there are {workers}."
            )
        order = msgspec.structs.replace(order, stages=stages or workers // in_a_stage)
        self.key: str | None = None
        """The cluster key, if the broker asks for one."""
        self.url: str | None = None
        """Of the gateway, with `http`: True, or the HTTP options of `shardctl up` by name."""
        self._children: list[ChildProcess] = []
        try:
            http_options = {} if isinstance(http, bool) else http
            served = msgspec.structs.asdict(order)
            broker_options = {
                "model": served.pop("name"),
                **served,
                "host": host,
                "port": port,
                "min_workers": workers,
                "capacity_wait": None if port else _PRIVATE_CAPACITY_WAIT,
                "require_key": require_key,
                "no_announce": not announce,
                "no_http": not http,
                **http_options,
                "log_level": log_level,
            }
            self._children.append(ChildProcess("broker", "broker", broker_options))
            greeting = self._children[0].wait_for_greeting(BrokerError)
            self.address = str(Address(host, greeting.port).for_local_clients)
            if greeting.http_port:
                gateway = Address(http_options.get("http_host") or host, greeting.http_port).for_local_clients
                self.url = f"{'https' if http_options.get('tls_cert') else 'http'}://{gateway}"
            if greeting.needs_key:
                from shardctl.broker.auth.keyring import Keyring

                self.key = Keyring(state_folder()).key("cluster").reveal()
            worker_options = {
                "broker": self.address,
                "engine": engine,
                "device": device,
                "threads": threads,
                "memory": memory,
                "mlx_distributed": mlx_distributed,
                "shared_by": workers,
                "log_level": log_level,
            }
            for slot in range(workers):
                own = {"name": f"worker-{slot + 1}", "slot": slot}
                self._children.append(
                    ChildProcess(f"process of {own['name']}", "worker", worker_options | own, self.key)
                )
            for child in self._children[1:]:
                child.wait_for_greeting(WorkerError)
        except BaseException:
            self.close()
            raise

    @property
    def broker_pid(self) -> int:
        return self._children[0].pid

    @property
    def worker_pids(self) -> list[int]:
        """Of worker-1, worker-2 and so on."""
        return [child.pid for child in self._children[1:]]

    def check(self) -> None:
        """Raise if one of the processes has exited."""
        for index, child in enumerate(self._children):
            if child.ending:
                raise (WorkerError if index else BrokerError)(child.ending)

    def close(self) -> None:
        for child in self._children:
            child.kill()
        for child in self._children:
            child.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
