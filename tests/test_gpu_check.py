"""The parts of `python -m benchmarks.gpu` that need no GPU, no bundle and no llama.cpp."""

import json
import sys

import gguf
import numpy as np
import pytest

from benchmarks.gpu import bundle
from benchmarks.gpu.figures import Card, GpuResults
from benchmarks.gpu.options import parse_options
from benchmarks.gpu.schedule import Schedule
from benchmarks.gpu.tables import markdown
from benchmarks.programs import BenchmarkError
from benchmarks.random_checkpoint import Shape
from benchmarks.random_gguf import llama_gguf, tensor_bytes, write_random_gguf
from tests.models import REFERENCE, describe

SMALL_CARD = Card("A small card", free_bytes=8 * 10**9, copy_bandwidth=400e9)


def run(work, *arguments, **scripts):
    """With a shell script for each part, which by default succeeds. Return the verdict, the states and what ran."""
    started = []

    def command_for(part):
        started.append(part)
        return ["sh", "-c", scripts.get(part, "true")]

    schedule = Schedule(parse_options(["--work", str(work), *arguments]), command_for)
    schedule.results.card = SMALL_CARD
    is_finished = schedule.run()
    return is_finished, {part: outcome.state for part, outcome in schedule.results.outcomes.items()}, started


def test_a_part_that_fails_hangs_or_does_not_fit_stops_no_other_and_the_next_run_goes_on(tmp_path):
    is_finished, states, started = run(tmp_path, "--seconds", "4", sampler="echo 2 failed; exit 1", mlx4="sleep 60")
    assert not is_finished
    unfinished = {"sampler": "failed", "mlx4": "out of time", "llama-bf16": "does not fit", "bf16": "does not fit"}
    assert {part: state for part, state in states.items() if state != "done"} == unfinished
    assert started[-2:] == ["two-workers", "kernels"]
    assert "2 failed" in (tmp_path / "results.md").read_text("utf-8")
    is_finished, _, started = run(tmp_path)
    assert (is_finished, started) == (True, ["card", "checkpoints", "sampler", "mlx4"])
    assert run(tmp_path, "--parts", "q4_k_m")[2] == ["card", "checkpoints", "q4_k_m"]
    assert "references" in run(tmp_path, "--repeats", "2")[2], "other options make other figures"


def test_nothing_is_timed_during_the_build_and_ours_is_timed_without_it(tmp_path):
    built = tmp_path / "built"
    scripts = {"build": f"sleep 0.3; touch '{built}'; exit 1", "mlx4": f"test -e '{built}'"}
    is_finished, states, _ = run(tmp_path, "--parts", "mlx4", **scripts)
    assert (is_finished, states["llama-q4_k_m"], states["mlx4"]) == (False, "failed", "done")


def test_a_row_has_its_ratio_its_target_and_its_share_of_the_bandwidth():
    results = GpuResults({"machine": "a processor", "shape": "8b"}, card=SMALL_CARD, streamed_bytes={"mlx4": 4 * 10**9})
    results.ours["mlx4"] = {"decode": [90.0], "split": [85.0], "streams": [1600.0]}
    results.peer["q4_k_m"] = {"decode": [100.0]}
    lines = markdown(results).splitlines()
    assert lines[0].startswith("A small card, which copies at 400 GB/s")
    assert "| Decode | MLX 4-bit | 90.0 | 100.0 | 0.90 | 1.0, missed | 90 |" in lines
    assert "| Decode on 2 workers | MLX 4-bit | 85.0 | 100.0 | 0.85 | 0.8, met | 85 |" in lines
    assert "| 32 streams | MLX 4-bit | 1600.0 |  |  | 1.0 | 50 |" in lines


@pytest.mark.parametrize(("is_quantised", "dtype"), [(True, "Q4_K"), (False, "bf16")])
def test_a_random_gguf_file_opens_and_has_sane_weights(tmp_path, is_quantised, dtype):
    sizes = Shape(layers=2, hidden=256, mlp=1024, head_dim=8, is_tied=False, vocabulary=288)
    shape, path = llama_gguf(sizes, is_quantised), tmp_path / "model.gguf"
    write_random_gguf(path, shape, REFERENCE / "tiny" / "llama")
    assert describe(path, "auto").dtype.startswith(dtype)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    assert sum(tensor.n_bytes for tensor in tensors.values()) == tensor_bytes(shape)
    for tensor in tensors["blk.1.ffn_up.weight"], tensors["blk.1.ffn_down.weight"]:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert values.std() == pytest.approx(0.02, rel=0.2)
        assert len(np.unique(values, axis=0)) == len(values)


def test_a_bundle_that_is_missing_or_for_another_python_is_named(tmp_path):
    with pytest.raises(BenchmarkError, match=r"no bundle.*--prepare"):
        bundle.unpack(tmp_path, tmp_path)
    (tmp_path / "bundle.json").write_text(json.dumps({"version": 1, "python": "3.0"}))
    with pytest.raises(BenchmarkError, match=f"--python-version 3.{sys.version_info.minor}"):
        bundle.unpack(tmp_path, tmp_path)
