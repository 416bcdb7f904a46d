"""What a real broker does with the models in its state file."""

import threading
from contextlib import contextmanager

from shardctl import Client
from shardctl.broker.core.interfaces import PinnedModel
from shardctl.broker.core.settings import BrokerSettings
from shardctl.broker.core.standby.model_list import ModelList, ServedModel
from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.broker.persistence.served_models import StateFile
from shardctl.broker.server import BrokerServer
from shardctl.shared.errors import ModelError
from shardctl.shared.models.spec import Source
from shardctl.shared.net.address import Address
from shardctl.shared.protocol.options import ServeOptions
from tests.models import TINY, describe
from tests.processes import free_port, wait_until


class OfflineResolver(CheckpointResolver):
    def describe(self, options, pinned=None):
        if options.name != TINY:
            raise ModelError("The Hub cannot be reached.")
        return super().describe(options, pinned)


@contextmanager
def restarted_broker(folder, port):
    server = BrokerServer(Address("127.0.0.1", port), BrokerSettings(), state_folder=folder, resolver=OfflineResolver())
    thread = threading.Thread(target=server.run, args=(ServeOptions(TINY),))
    thread.start()
    try:
        with Client(str(server.address)) as client:
            yield client
    finally:
        server.stop()
        thread.join()


def test_a_pinned_model_is_described_as_it_was_whatever_its_name_means_now():
    model = describe(TINY, "q8", context=64, kv_tokens=100)
    assert CheckpointResolver().describe(ServeOptions("/no/such/folder"), PinnedModel.of(model)) == model


def test_a_model_that_cannot_be_opened_stays_in_the_file(tmp_path):
    port = free_port()
    on_the_hub = PinnedModel(Source("someone/model", "1" * 40), "mlx4", context=64, kv_tokens=128)
    in_a_lost_folder = PinnedModel(Source(str(tmp_path / "lost"), "1", is_folder=True), "f32", 64, 128)
    remembered = tuple(
        ServedModel(ServeOptions(pinned.source.location), pinned, is_loaded=True)
        for pinned in (on_the_hub, in_a_lost_folder)
    )
    StateFile(tmp_path, port).save(ModelList(remembered))

    with restarted_broker(tmp_path, port) as client:
        wait_until(lambda: any(served.options.name == TINY for served in StateFile(tmp_path, port).models))
        assert [model["state"] for model in client.status()["models"]] == ["waiting", "failed", "failed"]
    assert StateFile(tmp_path, port).models[1:] == remembered
