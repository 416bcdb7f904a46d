import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.exhaustive import exhaustive, matrix
from tests.simulator.faults import KINDS
from tests.simulator.run import run_seed

SEEDS = 300


def test_a_few_more_seeds_break_no_invariant():
    assert all(run_seed(seed)["requests"] for seed in range(SEEDS, SEEDS + 30))


@exhaustive
def test_many_seeds_break_no_invariant_and_bring_every_event_about():
    """A failure names its seed; `python -m tests.simulator --start SEED --seeds 1` shows the trace."""
    counts = sum(map(run_seed, range(SEEDS)), Counter())
    failed = sum(count for key, count in counts.items() if key[0] == "failed")
    assert failed < counts["requests"] / 50
    assert [kind for kind in KINDS if not (counts[kind, "prefill"] and counts[kind, "decode"])] == []
    assert min(counts[event] for event in ("cache hits", "preemptions", "failovers")) > SEEDS / 3


def test_models_with_bounded_state_break_no_invariant():
    seeds = range(20)
    counts = sum((run_seed(seed, has_bounded_state=True) for seed in seeds), Counter())
    assert min(counts[event] for event in ("cache hits", "preemptions", "failovers")) > len(seeds) / 3


@matrix("has_bounded_state", [False, True])
def test_drafts_break_no_invariant(has_bounded_state):
    seeds = range(24)
    counts = sum((run_seed(seed, None, has_bounded_state, has_draft_model=True) for seed in seeds), Counter())
    assert min(counts[event] for event in ("right drafts", "wrong drafts", "stale steps")) > len(seeds) / 3


@matrix(("has_bounded_state", "has_draft_model"), [(False, False), (True, True)])
@pytest.mark.parametrize("kind", ["causal tower", "bidirectional tower"])
def test_pictures_break_no_invariant(kind, has_bounded_state, has_draft_model):
    seeds = range(12)
    counts = sum((run_seed(seed, None, has_bounded_state, has_draft_model, kind) for seed in seeds), Counter())
    assert min(counts[event] for event in ("encoded tiles", "failovers")) > len(seeds) / 3


@pytest.mark.parametrize("kind", ["embedding decoder", "embedding encoder"])
def test_embeddings_break_no_invariant(kind):
    assert sum(run_seed(seed, kind=kind)["failovers"] for seed in range(16))


def test_a_seed_gives_one_trace_whatever_the_hash_order(pytestconfig):
    program = "from tests.simulator.run import run_seed\nfor s in range(5): run_seed(s, t := []); print(*t)"
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", program], cwd=pytestconfig.rootpath, env=os.environ | {"PYTHONHASHSEED": n}
        )
        for n in "12"
    )
    assert b"FAULT" in first
    assert first == second
