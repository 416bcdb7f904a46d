import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardctl.cli.training.batches import examples_of_step, pack_evenly
from shardctl.cli.training.dataset import Dataset
from shardctl.cli.training.display import thinned
from shardctl.cli.training.settings import TrainingSettings
from shardctl.shared.protocol.training import MAX_CURVE_POINTS, NO_TARGET, Example


def test_each_epoch_has_every_example_once_in_an_order_of_its_own():
    order = [index for step in range(1, 6) for index in examples_of_step(step, 4, 10, seed=0)]
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert order[:10] != order[10:]
    assert examples_of_step(3, 4, 10, seed=0) == order[8:12] != examples_of_step(3, 4, 10, seed=1)


@given(st.lists(st.integers(1, 100), min_size=1, max_size=40), st.integers(100, 300), st.integers(1, 8))
def test_packing_keeps_every_example_and_the_capacity(lengths, capacity, stages):
    batches = pack_evenly(list(range(len(lengths))), dict(enumerate(lengths)), capacity, stages)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert all(0 < sum(lengths[index] for index in batch) <= capacity for batch in batches)


@pytest.mark.parametrize(("stages", "sizes"), [(1, [8]), (2, [3, 3, 2]), (8, [1] * 8)])
def test_more_stages_get_more_micro_batches(stages, sizes):
    assert list(map(len, pack_evenly(list(range(8)), dict.fromkeys(range(8), 60), 512, stages))) == sizes


def test_a_row_predicts_the_next_token_only_within_an_answer():
    data = Dataset()
    data.add(Example((1, 2, 3, 4, 5, 6), ((2, 4), (5, 6))))
    data.add(Example((7, 8), ((1, 2),)))
    batch = data.micro_batch([1, 0])
    assert batch.lengths == (1, 5)
    assert list(memoryview(batch.tokens).cast("i")) == [7, 1, 2, 3, 4, 5]
    assert list(memoryview(batch.targets).cast("i")) == [8, NO_TARGET, 3, 4, NO_TARGET, 6]
    assert (data.targets_of(0), data.targets, data.longest) == (3, 4, 5)


def test_the_learning_rate_rises_and_falls_and_no_step_has_none():
    settings = TrainingSettings(learning_rate=1.0, warmup_steps=2)
    assert [settings.learning_rate_at(step, 6) for step in range(1, 7)] == [0.5, 1, 1, 0.75, 0.5, 0.25]


def test_a_long_curve_is_thinned_to_its_means():
    curve = thinned([(step, step % 2) for step in range(1, 1001)])
    assert len(curve) <= MAX_CURVE_POINTS
    assert curve[-1] == (1000, 0.5)
