"""Converted files, and checkpoints that are unusual or bad."""

import errno
import json
import os
import shutil
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from shardctl.shared.checkpoint.encodings.floats import read_floats
from shardctl.shared.checkpoint.sources import load_manifest
from shardctl.shared.checkpoint.tensors import StoredTensor
from shardctl.shared.errors import ModelError
from shardctl.worker.engines.cpu import weights
from shardctl.worker.engines.cpu.compiler import compile_callback
from shardctl.worker.weights import converted
from shardctl.worker.weights.converted import ConvertedWeights
from tests.models import TINY, describe
from tests.worker.engines.pipeline import Pipeline, load, some_tokens

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def make(tmp_path):
    """Return a variant of the tiny checkpoint. It is in a new folder, so nothing of it has been converted yet."""
    original = Path(TINY) / "model.safetensors"
    stored = load_manifest(describe(TINY, "f32").source).tensors

    def make(dtype="q8", edit=lambda tensors: None, **settings):
        tensors = {
            name: read_floats(StoredTensor(name, original, info.start, info)).reshape(info.shape)
            for name, info in stored.items()
        }
        edit(tensors)
        header, end = {}, 0
        for name, tensor in tensors.items():
            header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [end, end := end + tensor.nbytes]}
        folder, text = tmp_path / f"model-{len(list(tmp_path.iterdir()))}", json.dumps(header).encode()
        folder.mkdir()
        content = [len(text).to_bytes(8, "little"), text, *(tensor.tobytes() for tensor in tensors.values())]
        (folder / "model.safetensors").write_bytes(b"".join(content))
        (folder / "config.json").write_text(json.dumps(json.loads(Path(TINY, "config.json").read_text()) | settings))
        return describe(str(folder), dtype)

    return make


def folder_of(model):
    return ConvertedWeights(model.source, model.dtype, weights.FORMAT_VERSION).folder


def files_of(model):
    return sorted(path.name for path in folder_of(model).iterdir())


def logits_of(model, cuts=(), chunk=20):
    with Pipeline(model, cuts) as pipeline:
        return pipeline.feed(0, some_tokens(40), chunk)


def test_a_shard_converts_only_its_own_tensors(make):
    model = make()
    load(model, 1, 3).close()
    assert files_of(model) == ["layer-1.bin", "layer-2.bin"]


def test_a_tied_head_is_the_embedding_and_is_stored_once(make):
    tied = make(edit=lambda tensors: tensors.pop(HEAD), tie_word_embeddings=True)
    copied = make(edit=lambda tensors: tensors.update({HEAD: tensors[EMBEDDING]}))
    np.testing.assert_array_equal(logits_of(tied), logits_of(copied))
    np.testing.assert_array_equal(logits_of(tied, (2,)), logits_of(copied))
    assert set(files_of(copied)) - set(files_of(tied)) == {"head.bin"}


@pytest.mark.parametrize("chunk", [1, 20])
def test_a_vocabulary_of_any_size(make, chunk):
    def shorten(tensors):
        tensors.update({name: tensors[name][:261] for name in (EMBEDDING, HEAD)})

    np.testing.assert_array_equal(
        logits_of(make(edit=shorten, vocab_size=261), chunk=chunk), logits_of(make())[:, :261]
    )


def test_converting_in_many_blocks_gives_the_same_weights(make, monkeypatch):
    expected = logits_of(make())
    monkeypatch.setattr(weights, "_WEIGHTS_AT_ONCE", 1)
    np.testing.assert_array_equal(logits_of(make()), expected)


def test_another_split_needs_neither_the_checkpoint_nor_the_compiler(make):
    model = make()
    expected = logits_of(model)
    shutil.rmtree(model.source.location)
    compile_callback.cache_clear()
    load(model, 1, 2).close()
    compiled = compile_callback.cache_info().misses
    np.testing.assert_array_equal(logits_of(model, (1, 3)), expected)
    assert compile_callback.cache_info().misses == compiled


DAMAGE = {
    "empty": lambda content: b"",
    "cut off": lambda content: content[:-1],
    "a page of zeros": lambda content: content[:4096] + bytes(4096) + content[8192:],
    "the last bit": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
    "other version": lambda content: content[:8] + b"\xff" + content[9:128] + bytes(len(content) - 128),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_made_again(make, damage):
    model = make()
    expected, path = logits_of(model), folder_of(model) / "layer-2.bin"
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    np.testing.assert_array_equal(logits_of(model), expected)


def remove_checksums(model):
    shutil.rmtree(folder_of(model).parent / "checksums")


def test_files_without_checksums_are_compared_with_the_checkpoint(make):
    model = make()
    expected = logits_of(model)
    damaged, intact = folder_of(model) / "layer-0.bin", folder_of(model) / "layer-1.bin"
    inode = intact.stat().st_ino
    remove_checksums(model)
    damaged.write_bytes(DAMAGE["a page of zeros"](damaged.read_bytes()))
    np.testing.assert_array_equal(logits_of(model), expected)
    assert intact.stat().st_ino == inode


def test_files_without_checksums_or_a_checkpoint_serve_and_are_checked_from_then_on(make):
    model = make()
    expected, path = logits_of(model), folder_of(model) / "layer-0.bin"
    remove_checksums(model)
    shutil.rmtree(model.source.location)
    np.testing.assert_array_equal(logits_of(model), expected)
    path.write_bytes(DAMAGE["a page of zeros"](path.read_bytes()))
    with pytest.raises(ModelError, match="does not exist on this machine"):
        logits_of(model)


def test_a_warm_start_checks_each_file_once(make, monkeypatch):
    model, checked, crc32 = make(), [], zlib.crc32
    load(model).close()
    monkeypatch.setattr(converted, "zlib", SimpleNamespace(crc32=lambda data: checked.append(len(data)) or crc32(data)))
    load(model).close()
    assert sorted(checked) == sorted(path.stat().st_size for path in folder_of(model).iterdir())


def test_two_workers_convert_the_same_file_at_once(make):
    model, both_are_writing = make(), threading.Barrier(2, timeout=60)

    def convert(_):
        waits = [both_are_writing.wait]
        load(model, on_progress=lambda report: report.phase == "loading" and waits and waits.pop()()).close()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(convert, range(2)))
    assert all(name.endswith(".bin") for name in files_of(model))
    np.testing.assert_array_equal(logits_of(model), logits_of(make()))


def test_an_abandoned_load_leaves_no_file_and_no_thread(make):
    def give_up(report):
        if report.phase == "loading":
            raise KeyboardInterrupt

    model, threads = make(), set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        load(model, threads=3, on_progress=give_up)
    assert files_of(model) == []
    assert set(threading.enumerate()) <= threads


def test_only_old_drafts_are_cleared_away(make):
    model = make()
    folder_of(model).mkdir(parents=True)
    for name in ("old.draft", "recent.draft"):
        (folder_of(model) / name).touch()
    os.utime(folder_of(model) / "old.draft", (0, 0))
    load(model, 1, 2).close()
    assert files_of(model) == ["layer-1.bin", "recent.draft"]


def test_a_full_disk(make, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = make()
    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(ModelError, match=r"No space left on device.*SHARDCTL_HOME"):
        load(model)
    assert files_of(model) == []


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [("f32", np.nan, "not finite"), ("q4", -np.inf, "not finite"), ("f16", -7e4, "too large for f16")],
)
def test_a_weight_that_cannot_be_held(make, dtype, value, message):
    with pytest.raises(ModelError, match=f"{HEAD}.*{message}"):
        load(make(dtype, lambda tensors: np.put(tensors[HEAD], 1000, value)))


@pytest.mark.parametrize(("size", "value"), [("hidden_size", 72), ("intermediate_size", 100), ("head_dim", 24)])
def test_a_size_that_the_layout_cannot_take(make, size, value):
    with pytest.raises(ModelError, match=f"is {value}, and the cpu engine needs a multiple of"):
        load(make(**{size: value}))


def test_keys_and_values_saturate(make):
    def inflate(tensors):
        for projection in "kv":
            tensors[f"model.layers.1.self_attn.{projection}_proj.weight"] *= 1e6

    assert np.isfinite(logits_of(make("f32", inflate))).all()
