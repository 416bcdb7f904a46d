"""Recurrent states, sliding windows and latents: what they hold, and where they can be cut."""

import numpy as np
import pytest

from tests.exhaustive import matrix
from tests.models import REFERENCE, describe
from tests.worker.engines.pipeline import Pipeline, some_tokens


def tiny(family):
    return Pipeline(describe(REFERENCE / "tiny" / family, "f32"), engine="mlx")


@matrix("family", ["gemma4_text", "qwen3_5_text"])
def test_a_sequence_goes_on_from_a_snapshot(family):
    prefix, left, right = some_tokens(61), some_tokens(6, 1), some_tokens(6, 2)
    with tiny(family) as pipeline:
        expected_left, expected_right = (pipeline.feed(i, prefix + end)[61:] for i, end in ((8, left), (9, right)))
        pipeline.prefill(0, prefix)
        pipeline.each("snapshot", 0, 61)
        pipeline.prefill(0, some_tokens(40, 3))
        pipeline.each("snapshot", 0, 101)
        with pytest.raises(ValueError, match="no snapshot at 60"):
            pipeline.each("fork", 1, 0, 60)
        pipeline.each("fork", 1, 0, 61)
        pipeline.each("truncate", 0, 61)
        together = pipeline.step({0: left, 1: right[:1]})
        pipeline.each("fork", 2, 1, 62)
        pipeline.each("free", 0)
        np.testing.assert_allclose(together[:6], expected_left, atol=0.02)
        np.testing.assert_allclose([together[6], *pipeline.feed(2, right[1:], 1)], expected_right, atol=0.02)

        pipeline.each("truncate", 2, 61)  # to the snapshot that it has inherited
        np.testing.assert_allclose(pipeline.feed(2, left), expected_left, atol=0.02)
        pipeline.each("drop_snapshot", 2, 61)
        with pytest.raises(ValueError, match="no snapshot at 61"):
            pipeline.each("truncate", 2, 61)


@matrix("family", ["gpt_oss", "qwen3_5_text", "deepseek_v3"])
def test_a_sequence_and_its_snapshot_hold_what_the_broker_charges(family, active_bytes):
    with tiny(family) as pipeline:
        spec = pipeline.shards[0].spec
        every_token = 224 * sum(layer.state_per_token for layer in spec.layer_sizes if not layer.held_window)
        charge = spec.model.bounded_state.charge(224)
        empty = active_bytes()
        pipeline.prefill(0, some_tokens(189))
        pipeline.each("snapshot", 0, 189)
        pipeline.feed(0, some_tokens(4), 1)
        assert every_token <= active_bytes() - empty <= every_token + 2 * charge + 1000
        pipeline.each("drop_snapshot", 0, 189)
        assert active_bytes() - empty <= every_token + charge + 1000
