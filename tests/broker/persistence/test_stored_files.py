import json
import shutil
import stat
from pathlib import Path

import pytest
from msgspec.structs import replace

from shardctl import BrokerError
from shardctl.broker.auth.keyring import Keyring
from shardctl.broker.core.interfaces import PinnedModel
from shardctl.broker.core.standby.election import Pairing
from shardctl.broker.core.standby.model_list import ModelList, ServedModel
from shardctl.broker.persistence.served_models import StateFile
from shardctl.shared.models.spec import Source
from shardctl.shared.net.keys import Key
from shardctl.shared.protocol.options import ServeOptions
from tests.mutation import mutated

STORED = Path(__file__).with_name("stored")
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVED = ServedModel(
    ServeOptions(NAME, dtype="q8", stages=2),
    PinnedModel(Source(NAME, "12fd25f77366fa6b3b4b768ec3050bf629380bac"), "q8", context=8192, kv_tokens=16384),
)


@pytest.mark.parametrize("format", [1, 2])
def test_each_format_of_the_state_opens_and_is_saved_as_format_2(tmp_path, format):
    path = shutil.copy(STORED / f"broker-format-{format}.json", tmp_path / "broker-7700.json")
    state = StateFile(tmp_path, 7700)
    assert state.models == (SERVED,)
    state.save(state.served)
    assert json.loads(path.read_text()) == json.loads((STORED / "broker-format-2.json").read_text())


def test_format_3_is_written_only_while_an_older_broker_would_miss_an_adapter_or_a_name(tmp_path):
    path = shutil.copy(STORED / "broker-format-3.json", tmp_path / "broker-7700.json")
    state = StateFile(tmp_path, 7700)
    options = replace(SERVED.options, adapter="/adapters/tuned", names=("tuned",))
    pinned = replace(SERVED.pinned, adapter=Source("/adapters/tuned", "0123", is_folder=True, is_adapter=True))
    tuned = ServedModel(options, pinned, is_loaded=True)
    assert state.models == (tuned,)
    for models, format in ((SERVED,), 2), ((tuned,), 3):
        state.save(ModelList(models))
        assert json.loads(path.read_text()) == json.loads((STORED / f"broker-format-{format}.json").read_text())


def test_format_4_is_written_only_for_on_demand_models_a_chosen_default_or_a_pair(tmp_path):
    path = shutil.copy(STORED / "broker-format-4.json", tmp_path / "broker-7700.json")
    state = StateFile(tmp_path, 7700)
    plain = ModelList((SERVED,))
    on_demand = ModelList((replace(SERVED, options=replace(SERVED.options, on_demand=True, keep_alive=60.0)),))
    pairing = Pairing(term=3, owns_term=True, partner="nas:7700", partner_name="10.0.0.2:7700", standby_for="nas:7700")
    assert (state.served, state.pairing) == (replace(on_demand, default=NAME), pairing)

    formats = []
    for contents in (on_demand, None), (replace(plain, default=NAME), None), (plain, pairing), (plain, None):
        state.save(*contents)
        formats.append(json.loads(path.read_text())["format"])
    assert formats == [4, 4, 4, 2]


def test_format_1_of_the_keys_still_opens_and_spells_the_same_keys(tmp_path):
    shutil.copy(STORED / "keys-format-1.json", tmp_path / "keys.json")
    key = Keyring(tmp_path).key("client")
    assert key.secret == bytes([3] * 32)
    assert key.reveal() == (STORED / "client-key-format-1.txt").read_text().strip()
    assert Key.parse(key.reveal()) == key
    assert "secret" not in repr(key)


def test_state_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch):
    first = (SERVED,)
    StateFile(tmp_path, 1).save(ModelList(first))

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(BrokerError, match="No space left"):
        StateFile(tmp_path, 1).save(ModelList())
    assert StateFile(tmp_path, 1).models == first
    assert [path.name for path in tmp_path.iterdir()] == ["broker-1.json"]
    assert StateFile(tmp_path, 2).models == ()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"format": 5}', "has format 5"),
        ('{"format": 1, "bro', "damaged"),
        ("", "damaged"),
        pytest.param('{"a":' * 100_000, "damaged", id="deep nesting"),
    ],
)
def test_a_file_that_is_not_understood_is_named_and_left_alone(tmp_path, content, words):
    for name, read in (("keys.json", Keyring), ("broker-1.json", lambda folder: StateFile(folder, 1))):
        (tmp_path / name).write_text(content)
        with pytest.raises(BrokerError, match=rf"{name} .*{words}"):
            read(tmp_path)
        assert (tmp_path / name).read_text() == content


def is_read_after_mutation(folder, stored, seed):
    """Having checked that the file is either usable, or named in the error and left alone."""
    path = folder / ("keys.json" if stored.startswith("keys") else "broker-1.json")
    content = mutated(json.loads((STORED / stored).read_text()), seed)
    path.write_text(content)
    try:
        if path.name == "keys.json":
            assert len(Keyring(folder).key("client").secret) == 32
        else:
            assert all(isinstance(model, ServedModel) for model in StateFile(folder, 1).models)
    except BrokerError as error:
        assert (str(path) in str(error), path.read_text()) == (True, content)
        return False
    return True


@pytest.mark.parametrize("stored", ["broker-format-1.json", "broker-format-2.json", "keys-format-1.json"])
def test_a_mutated_file_is_read_or_named(tmp_path, stored):
    assert {is_read_after_mutation(tmp_path, stored, seed) for seed in range(200)} == {True, False}


def test_keys_are_random_private_and_kept(tmp_path):
    key = Keyring(tmp_path / "one").key("cluster")
    assert Keyring(tmp_path / "one").key("cluster") == key != Keyring(tmp_path / "two").key("cluster")
    assert stat.S_IMODE((tmp_path / "one" / "keys.json").stat().st_mode) == 0o600
