"""A whole model in 4 bits on the simulated card, where its products round their inputs."""

import json

import numpy as np
import pytest

from shardctl.shared.protocol.steps import Span
from tests.exhaustive import exhaustive
from tests.models import REFERENCE, describe
from tests.worker.engines.pipeline import Pipeline, follow, load
from tests.worker.engines.test_references import ROUNDED_TOLERANCE

pytestmark = [exhaustive, pytest.mark.parametrize("device", ["CUDA"], indirect=True)]
FOLDER = REFERENCE / "mlx" / "llama-4bit"


def test_it_follows_its_reference(device):
    with Pipeline(describe(FOLDER, "auto"), engine="tinygrad", device=device) as pipeline:
        assert np.max(follow(pipeline, json.loads((FOLDER / "expected.json").read_text()))) < ROUNDED_TOLERANCE


def test_the_kernels_of_a_layer(device, card):
    """Attention takes two in so short a context, and the products four. Larger batches round inputs apart."""

    def kernels(layers):
        shard, counts = load(describe(FOLDER, "auto"), 1, 1 + layers, engine="tinygrad", device=device), []
        for rows in 1, 8, 32:
            card.counts.clear()
            shard.forward([Span(rows, 0, rows)], np.ones((rows, 64), np.float32), [])
            counts.append(card.counts["kernels"])
        shard.close()
        return np.array(counts)

    assert (kernels(2) - kernels(1)).tolist() == [6, 8, 10]
