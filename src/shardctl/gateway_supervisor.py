"""The gateway that a broker runs beside itself."""

import dataclasses
import logging
import threading
import time

from shardctl.cli.options import HttpOptions
from shardctl.shared.errors import BrokerError, ShardctlError
from shardctl.shared.net.address import Address
from shardctl.supervision import ChildProcess

log = logging.getLogger(__name__)


_RESTART_SECONDS = 1


class GatewaySupervisor:
    """Runs a gateway as a child process, and starts another whenever it ends. It ends with this process."""

    def __init__(
        self, broker: Address, http: HttpOptions, *, default_port: int, require_key: bool, log_level: str
    ) -> None:
        host = http.http_host or broker.host
        self._options = dataclasses.asdict(http) | {
            "broker": broker.for_local_clients,
            "require_key": require_key,
            "log_level": log_level,
            "http_host": host,
            "http_port": default_port if http.http_port is None else http.http_port,
        }
        self._child = self._spawn()
        self.address = Address(host, self._child.wait_until_started(BrokerError).port)
        self._options["http_port"] = self.address.port  # even if it was picked freely, a restart keeps it
        threading.Thread(target=self._restart_forever, name="gateway", daemon=True).start()

    def _spawn(self) -> ChildProcess:
        return ChildProcess(name="gateway", command="gateway", options=self._options)

    def _restart_forever(self) -> None:
        while True:
            self._child.wait()
            log.warning("%s Starting another.", self._child.exit_message)
            self._child.kill()  # closes its pipes
            time.sleep(_RESTART_SECONDS)
            self._child = self._spawn()
            try:
                self._child.wait_until_started(BrokerError)
            except ShardctlError as error:
                log.warning("%s", error)
