import os
import shutil

import pytest

from shardctl import ModelError
from shardctl.shared.repository import pin
from shardctl.worker.weights.checkpoint import Checkpoint
from tests.models import TINY

NORM = {"model.norm.weight": (64,)}


def test_a_copy_of_a_folder_is_taken_and_other_weights_at_the_same_path_are_not(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    source, weights = pin(str(folder)), folder / "model.safetensors"

    os.utime(weights, (0, 0))
    assert Checkpoint(source).fetch(NORM, print)["model.norm.weight"].rows(0, 64).shape == (64,)
    assert pin(str(folder)) != source, "converted weights should not outlive a save"

    weights.write_bytes(weights.read_bytes()[:-8192] + bytes(8192))
    with pytest.raises(ModelError, match="differ from those that the broker opened"):
        Checkpoint(source).fetch(NORM, print)
