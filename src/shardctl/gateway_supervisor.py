"""The gateway that runs beside a broker."""

import logging
import threading
from collections.abc import Mapping
from typing import Any

from shardctl.shared.errors import BrokerError, ShardctlError
from shardctl.shared.net.address import HTTP_PORT_OFFSET, Address
from shardctl.supervision import ChildProcess

log = logging.getLogger(__name__)

_RESTART_SECONDS = 1
# Time to give each stream its last event.
_STOP_SECONDS = 5


class GatewaySupervisor:
    """Runs a gateway as a child process, and starts another whenever it ends. It ends with `stop` or this process.

    `http` holds the HTTP options by name. Where the broker's port was picked freely, so is the gateway's.
    """

    def __init__(
        self, broker: Address, http: Mapping[str, Any], *, is_port_free: bool, require_key: bool, log_level: str
    ) -> None:
        host = http.get("http_host") or broker.host
        port = http.get("http_port")
        if port is None:
            port = 0 if is_port_free else broker.port + HTTP_PORT_OFFSET
        self._options = {
            **http,
            "broker": broker.for_local_clients,
            "require_key": require_key,
            "log_level": log_level,
            "http_host": host,
            "http_port": port,
        }
        self._stopped = threading.Event()
        self._spawning = threading.Lock()  # so that `stop` misses no child
        self._child = self._spawn()
        try:
            self.address = Address(host, self._child.wait_until_started(BrokerError).port)
        except BaseException:
            self._child.stop(0)
            raise
        self._options["http_port"] = self.address.port  # even if it was picked freely, a restart keeps it
        threading.Thread(target=self._restart_until_stopped, name="gateway", daemon=True).start()

    def stop(self) -> None:
        with self._spawning:
            self._stopped.set()
        self._child.stop(_STOP_SECONDS)

    def _spawn(self) -> ChildProcess:
        return ChildProcess(name="gateway", command="gateway", options=self._options)

    def _restart_until_stopped(self) -> None:
        self._child.wait()
        while not self._stopped.wait(_RESTART_SECONDS):
            with self._spawning:
                if self._stopped.is_set():
                    return
                log.warning("%s Starting another.", self._child.exit_message)
                self._child.kill()  # closes its pipes
                self._child = self._spawn()
                try:
                    self._child.wait_until_started(BrokerError)
                except ShardctlError as error:
                    log.warning("%s", error)
            self._child.wait()
