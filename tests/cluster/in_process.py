"""A real broker on a thread, for tests that need other settings than the command line offers."""

import threading
from contextlib import contextmanager

from shardctl.broker.core.settings import BrokerSettings
from shardctl.broker.server import BrokerServer
from shardctl.shared.net.address import Address
from shardctl.shared.protocol.options import ServeOptions


@contextmanager
def broker_thread(port, model, **settings):
    server = BrokerServer(Address("127.0.0.1", port), BrokerSettings(**settings))
    options = ServeOptions(model, stages=settings.get("min_workers")) if model else None
    thread = threading.Thread(target=server.run, args=(options,))
    thread.start()
    try:
        yield server
    finally:
        server.stop()
        thread.join()
