import math
import os
import subprocess
import sys

import numpy as np
import pytest

from shardctl.shared.protocol.steps import Sampling
from shardctl.worker.core.shard import SampleTask
from shardctl.worker.sampling.host_sampler import sample, warm_up
from tests.exhaustive import exhaustive, matrix
from tests.worker.sampling.comparison import is_near_tie

FILTERS = [
    {},
    {"temperature": 0.6},
    {"top_k": 5},
    {"top_p": 0.7},
    {"top_p": 0.3, "temperature": 2.0},
    {"min_p": 0.2},
    {"top_k": 12, "top_p": 0.8, "temperature": 1.5},
    {"top_k": 20, "top_p": 0.9, "min_p": 0.3, "temperature": 0.8},
]


def random_logits(size, seed=0, spread=1.0):
    return (np.random.default_rng(seed).standard_normal(size) * spread).astype(np.float32)


def answer(logits, position=0, history=(), prompt_length=0, given=None, top_logprobs=0, **sampling):
    packed = np.array(history, "<i4").tobytes()
    draw = SampleTask(0, position, Sampling(**sampling), given, packed, prompt_length, top_logprobs)
    return sample(np.array([logits], np.float32), [draw])[0]


def greedy(logits, **options):
    return answer(logits, temperature=0, **options).token


def tokens_drawn(logits, count, **sampling):
    draws = [SampleTask(0, position, Sampling(**sampling)) for position in range(count)]
    return [drawn.token for drawn in sample(np.tile(np.float32(logits), (count, 1)), draws)]


def reference(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The probability of each token, by sorting."""
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    weights *= (np.cumsum(weights) - weights < top_p * weights.sum()) & (weights >= min_p)
    probabilities = np.zeros(len(logits))
    probabilities[order] = weights / weights.sum()
    return probabilities


def assert_fits(tokens, probabilities):
    """Pearson's test, at about one false alarm in 30,000 (Wilson and Hilferty's approximation)."""
    counts, kept = np.bincount(tokens, minlength=len(probabilities)), probabilities > 0
    assert set(tokens) == set(np.flatnonzero(kept))
    expected = len(tokens) * probabilities[kept]
    freedom = kept.sum() - 1
    statistic = ((counts[kept] - expected) ** 2 / expected).sum()
    assert statistic < freedom * (1 - 2 / (9 * freedom) + 4 * math.sqrt(2 / (9 * freedom))) ** 3


@matrix("filters", FILTERS, quick=[FILTERS[0], FILTERS[-1]], ids=str)
def test_draws_follow_the_filtered_distribution(filters):
    logits = random_logits(37, spread=0.8)
    assert_fits(tokens_drawn(logits, 12_000, seed=7, **filters), reference(logits, **filters))


@pytest.mark.parametrize("filters", FILTERS, ids=str)
@pytest.mark.parametrize("size", [61, 1003, 49_152])
def test_a_filter_is_the_same_as_ruling_out_what_the_reference_drops(size, filters):
    logits = random_logits(size, seed=size, spread=2.5)
    masked = np.where(reference(logits, **filters) > 0, logits, -np.inf)
    unfiltered = tokens_drawn(masked, 60, seed=3, temperature=filters.get("temperature", 1.0))
    assert tokens_drawn(logits, 60, seed=3, **filters) == unfiltered


def test_neighbouring_seeds_and_positions_are_independent():
    flat = np.zeros(6)
    pairs = {
        "seeds": [(answer(flat, seed=2 * n), answer(flat, seed=2 * n + 1)) for n in range(2000)],
        "positions": [(answer(flat, 2 * n), answer(flat, 2 * n + 1)) for n in range(2000)],
        "swapped": [(answer(flat, n, seed=n + 1), answer(flat, n + 1, seed=n)) for n in range(2000)],
    }
    for drawn in pairs.values():
        assert_fits([6 * first.token + second.token for first, second in drawn], np.full(36, 1 / 36))


def test_a_long_tail_of_unlikely_tokens_gets_its_share():
    logits = np.zeros(20_001, np.float32)
    logits[0] = math.log(20_000)
    groups = [(token + 1999) // 2000 for seed in range(10) for token in tokens_drawn(logits, 300, seed=seed)]
    assert_fits(groups, np.array([0.5] + [0.05] * 10))


def test_every_bit_of_the_seed_counts():
    seeds = [0, 1, -1, 2**32, 2**62, 2**63 - 1, -(2**63)]
    assert len({tuple(tokens_drawn(np.zeros(100), 8, seed=seed)) for seed in seeds}) == len(seeds)


def test_a_draw_does_not_depend_on_its_batch_and_leaves_the_logits_alone():
    logits = random_logits((4, 203), spread=2)
    settings = Sampling(seed=5, top_p=0.9, repetition_penalty=1.3, logit_bias=((3, 2.0),))
    draws = [SampleTask(row, row, settings, history=np.int32([1, 2]).tobytes(), top_logprobs=2) for row in range(4)]
    together = sample(logits, draws)
    assert np.array_equal(logits, random_logits((4, 203), spread=2))
    assert together == [sample(logits[row : row + 1], [draws[row]])[0] for row in range(4)]
    unaligned_and_read_only = np.frombuffer(b"." + logits.tobytes(), np.float32, offset=1).reshape(logits.shape)
    assert sample(unaligned_and_read_only, draws) == sample(np.asfortranarray(logits), draws) == together


def test_ties_go_to_the_lowest_id():
    logits = [0, 3, 1, 3, 3, 3, 0]
    assert greedy(logits) == 1
    assert set(tokens_drawn(logits, 100, top_k=1)) == {1}
    assert set(tokens_drawn(logits, 100, top_k=3)) == {1, 3, 4}
    assert set(tokens_drawn(np.zeros(40), 300, top_p=0.25)) == set(range(10))
    assert [token for token, _ in answer(logits, top_logprobs=6).top] == [1, 3, 4, 5, 2, 0]


@pytest.mark.parametrize("size", [1, 2, 7, 8, 9, 31, 33, 511, 513, 1025, 128_256])
def test_logprobs_match_numpy(size):
    logits = random_logits(size, seed=size, spread=4) - 50
    expected = logits - np.logaddexp.reduce(logits.astype(np.float64))
    scored = answer(logits, given=size - 1, top_logprobs=5)
    assert (scored.token, scored.logprob) == (size - 1, pytest.approx(expected[-1], abs=1e-5))
    best = np.argsort(-logits)[:5]
    assert scored.top == tuple((token, pytest.approx(expected[token], abs=1e-5)) for token in best)
    logits[-1] = 100
    assert answer(logits, top_p=0.9).token == size - 1


def test_logprobs_ignore_the_sampling_settings_and_equal_their_top_entry():
    logits = random_logits(50)
    settings = {"temperature": 3.0, "top_k": 9, "logit_bias": ((4, 5.0),), "repetition_penalty": 2.0}
    for position in range(20):
        drawn = answer(logits, position, history=[4, 5], top_logprobs=99, **settings)
        assert drawn.logprob == dict(drawn.top)[drawn.token] == answer(logits, given=drawn.token).logprob
        assert drawn.top == answer(logits, top_logprobs=50).top


def test_the_repetition_penalty_counts_the_prompt_and_each_token_once():
    penalised = {"history": [0, 0, 0], "prompt_length": 3, "repetition_penalty": 2.0}
    assert [greedy([4, rival], **penalised) for rival in (1.9, 2.1)] == [0, 1]
    assert [greedy([-1, rival], **penalised) for rival in (-2.1, -1.9)] == [0, 1]


def test_presence_and_frequency_penalties_count_only_generated_tokens():
    history = {"history": [0, 1, 0, 0, 0], "prompt_length": 2}
    assert [greedy([4, rival], presence_penalty=1.0, **history) for rival in (2.9, 3.1)] == [0, 1]
    assert [greedy([4, rival], frequency_penalty=1.0, **history) for rival in (0.9, 1.1)] == [0, 1]
    assert [greedy([0, rival], frequency_penalty=-1.0, **history) for rival in (2.9, 3.1)] == [0, 1]
    assert greedy([1, 2], presence_penalty=2.0, repetition_penalty=2.0) == 1


@pytest.mark.parametrize(
    "penalty", [{"repetition_penalty": 2.0}, {"presence_penalty": 2.0}, {"frequency_penalty": 2.0}]
)
def test_a_window_counts_the_latest_tokens_of_prompt_and_answer(penalty):
    history = {"history": [0, 2, 2], "prompt_length": 2}
    chosen = [greedy([4, 3, 0], penalty_window=window, **penalty, **history) for window in (0, 2, 3, 4, 2**31 - 1)]
    assert chosen == [0, 0, 1, 1, 1]


def test_bias_comes_before_the_repetition_penalty_and_that_before_the_others():
    settings = {"logit_bias": ((0, 6.0),), "repetition_penalty": 2.0, "presence_penalty": 1.0, "history": [0]}
    assert [greedy([2, rival], **settings) for rival in (2.9, 3.1)] == [0, 1]


def test_bias_shifts_the_distribution():
    drawn = tokens_drawn(np.zeros(4), 4000, logit_bias=((0, -100.0), (1, math.log(2))))
    assert_fits(drawn, np.array([0, 0.5, 0.25, 0.25]))


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1e-6}, {"temperature": 5e-324}, {"top_p": 1e-9}, {"top_p": 0.0}, {"min_p": 1.0}, {"top_k": 1}],
    ids=str,
)
def test_extreme_settings_are_greedy(settings):
    logits = random_logits(1001, spread=3)
    assert set(tokens_drawn(logits, 30, **settings)) == {logits.argmax()}


def test_top_k_beyond_the_vocabulary_is_off():
    logits = random_logits(19)
    assert tokens_drawn(logits, 50, top_k=2**40) == tokens_drawn(logits, 50, top_k=19) == tokens_drawn(logits, 50)


@pytest.mark.parametrize("settings", [{}, {"temperature": 1e300}, {"top_k": 10}, {"top_p": 0.99}], ids=str)
def test_tokens_at_minus_infinity_are_never_drawn(settings):
    logits = np.full(21, -np.inf)
    logits[[3, 20]] = 1
    assert set(tokens_drawn(logits, 200, **settings)) == {3, 20}
    assert answer(logits, given=0).logprob == -math.inf
    assert answer(logits, given=3).logprob == pytest.approx(math.log(0.5))


@pytest.mark.filterwarnings("error")
def test_huge_values_do_not_overflow():
    assert answer([-3e38, 3e38, 0]).token == 1
    assert answer([1, 2, 3], history=[0], repetition_penalty=1e-300).token == 0
    assert answer([1, 2, 3], logit_bias=((1, 1e300),)).token == 1
    assert answer([-1, -np.inf], history=[0, 1], repetition_penalty=1e300).token == 0


@pytest.mark.parametrize("place", [0, 17, 99])
@pytest.mark.parametrize(("value", "message"), [(np.nan, "contain NaN"), (np.inf, r"contain \+inf")])
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"given": 1}], ids=str)
def test_a_broken_row_is_refused(place, value, message, options):
    logits = random_logits(100)
    logits[place] = value
    with pytest.raises(ValueError, match=f"position 12 {message}"):
        answer(logits, 12, **options)


def test_impossible_draws_are_refused():
    with pytest.raises(ValueError, match="are all -inf"):
        answer([-np.inf, -np.inf])
    with pytest.raises(ValueError, match="Every token is ruled out"):
        answer([0, -np.inf], logit_bias=((0, -math.inf),))
    for options in ({"given": 2}, {"given": -1}, {"logit_bias": ((2, 1.0),)}):
        with pytest.raises(ValueError, match="outside the vocabulary of 2"):
            answer([0, 0], **options)


@pytest.mark.parametrize(("rival", "is_near"), [(3 - 5e-7, True), (3 - 1e-4, False), (3, False)])
def test_only_rounding_excuses_another_samplers_token(rival, is_near):
    task = SampleTask(0, 0, Sampling(temperature=0))
    assert is_near_tie(np.float32([3, rival, 0]), task, expected=0, token=1) == is_near


def test_no_draws_give_no_samples():
    warm_up()
    assert sample(np.empty((0, 10), np.float32), []) == []


def fingerprint():
    logits = random_logits(5003, spread=3)
    return repr([answer(logits, position, top_logprobs=2, **filters) for position, filters in enumerate(FILTERS)])


@exhaustive
def test_a_processor_without_vector_extensions_gives_the_same_bits(request):
    program = "from tests.worker.sampling.test_host_sampler import fingerprint; print(fingerprint())"
    generic = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], env=generic, cwd=request.config.rootpath, text=True
    )
    assert printed.strip() == fingerprint()
