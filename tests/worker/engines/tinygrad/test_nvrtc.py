"""Every kernel through NVIDIA's own compiler and assembler, and how that library is found."""

import gc
import importlib
import itertools
import pkgutil
import re
from collections import Counter
from types import FunctionType

import pytest

from shardctl import WorkerError
from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
from shardctl.shared.checkpoint.encodings.ggml_blocks import BLOCK_TYPES
from shardctl.worker.engines import tinygrad
from shardctl.worker.engines.tinygrad.nvidia import nvrtc
from tests.exhaustive import exhaustive
from tests.ggml import random_blocks
from tests.models import REFERENCE, TINY, describe
from tests.nvrtc import CAPABILITIES, assert_compiles, kernel_name, need_nvrtc, sources_of
from tests.pictures import picture_case
from tests.worker.engines.pipeline import load

GTX_1080 = 61


def kernels_of_the_engine():
    """The names that they have on the device."""
    from shardctl.worker.engines.tinygrad.language import kernel

    for module in pkgutil.walk_packages(tinygrad.__path__, f"{tinygrad.__name__}."):
        importlib.import_module(module.name)
    launcher = kernel(print).__code__
    kernels = [each for each in gc.get_objects() if type(each) is FunctionType and each.__code__ is launcher]
    return [f"shard{each.__name__}" for each in kernels if each.__module__.startswith(tinygrad.__name__)]


def models():
    """Between them they must reach every kernel. Each comes with its first layer that needs loading."""
    yield describe(TINY, "q4"), 3
    yield describe(picture_case("gemma3").folder, "f16"), 0
    yield describe(REFERENCE / "tiny/qwen3_5_moe_text", "f16"), 2
    yield describe(REFERENCE / "tiny/gemma4_text", "f16"), 0
    yield describe(REFERENCE / "tiny/gemma4_experts", "f16"), 3
    yield describe(REFERENCE / "tiny/deepseek_v3", "f32"), 3


def sources_on(device):
    """All that the engine compiles for that simulated card, which must be one that it has not used yet."""
    from tinygrad import Device

    sources = []
    Device[device].compiler.compile_cached = lambda source: sources.append(source) or b"unused"
    for model, start in models():
        load(model, start, engine="tinygrad", device=device).close()
    return sources


def cheapest_cover(sources):
    """For each kernel and each intrinsic that it may call, the shortest source in which it does."""
    from shardctl.worker.engines.tinygrad.language.compiler import INTRINSICS

    intrinsics = re.findall(r"^INTRINSIC \w+ (\w+)\(", INTRINSICS, re.MULTILINE)
    shortest = {}
    for source in sorted(sources, key=len):
        body = source.removeprefix(INTRINSICS)
        for called in [None, *(name for name in intrinsics if f"{name}(" in body)]:
            shortest.setdefault((kernel_name(source), called), source)
    return list(dict.fromkeys(shortest.values()))


@exhaustive
def test_every_kernel_compiles_for_every_generation(card, monkeypatch):
    from shardctl.worker.engines.tinygrad import engine
    from shardctl.worker.engines.tinygrad.language import features_of

    need_nvrtc()
    card.computes = False
    monkeypatch.setattr(engine, "_self_test", lambda _: None)
    by_features = {}  # cards with the same features get the same sources
    sources = {}
    for capability in (GTX_1080, *CAPABILITIES):
        card.capability = divmod(capability, 10)
        device = f"CUDA:{capability}"
        if features_of(device) not in by_features:
            by_features[features_of(device)] = sources_on(device)
        sources[capability] = by_features[features_of(device)]

    assert_compiles(cheapest_cover(sources[GTX_1080]), [GTX_1080])
    for capability in CAPABILITIES:
        # It needs the plain kernels too, for shapes that do not fit its tiles.
        chosen = cheapest_cover(sources[capability] + sources[GTX_1080])
        assert Counter(set(map(kernel_name, chosen))) == Counter(kernels_of_the_engine()), (
            "Each kernel needs a name of its own, and one of `models` that reaches it."
        )
        assert_compiles(chosen, [capability])


@exhaustive
def test_the_products_of_every_packed_encoding_compile(card, monkeypatch):
    """For one row and for a batch. The generations take turns, since all get the same source."""
    from tinygrad import Device

    from shardctl.worker.engines.tinygrad import language as k
    from shardctl.worker.engines.tinygrad.kernels.matrices import DeviceLinear, multiply, upload_matrix
    from shardctl.worker.engines.tinygrad.memory import allocate

    need_nvrtc()
    card.computes = False
    device = "CUDA:86"
    monkeypatch.setattr(Device[device].compiler, "compile_cached", lambda _: b"unused")
    for name, capability in zip(BLOCK_TYPES, itertools.cycle(CAPABILITIES)):
        linear = DeviceLinear(upload_matrix(device, PackedGgml(name), 1024, [random_blocks(name, 128, 1024, 0)]))

        def products(linear=linear):
            return [multiply(allocate(device, k.FLOAT, rows, 1024), linear) for rows in (1, 64)]

        assert_compiles(sources_of(k.DeviceProgram(products, k.Scratch())), [capability])


def test_wrong_inline_assembly_is_noticed():
    source = 'extern "C" __global__ void __launch_bounds__(1) wrong(int* x) { asm("nonsense.s32 %0;" : "=r"(*x)); }'
    with pytest.raises(WorkerError, match=r"(?s)for sm_75.*nonsense"):
        assert_compiles([source])


def test_a_card_that_nvrtc_does_not_know_gets_ptx():
    compiler = need_nvrtc()
    code = compiler.compile('extern "C" __global__ void nothing() {}', 990)
    assert f".target sm_{compiler.capabilities[-1]}".encode() in code


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A machine without NVRTC. It takes files, under `site` for Python's packages and `toolkit` for CUDA_PATH."""
    monkeypatch.setattr("sys.path", [str(tmp_path / "site")])
    monkeypatch.setattr(nvrtc, "_TOOLKITS", ())
    monkeypatch.setattr("ctypes.util.find_library", lambda _: None)
    monkeypatch.setenv("CUDA_PATH", str(tmp_path / "toolkit"))
    for variable in ("NVRTC_PATH", "CUDA_HOME"):
        monkeypatch.delenv(variable, raising=False)

    def install(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        return [str(tmp_path / name) for name in names]

    return install


@pytest.mark.parametrize(
    ("wheel", "other", "toolkit"),
    [
        ("lib/libnvrtc.so.12", "lib/libnvrtc.alt.so.12", "lib64/libnvrtc.so.11.2"),
        ("bin/nvrtc64_120_0.dll", "bin/nvrtc64_120_0.alt.dll", "bin/x64/nvrtc64_130_0.dll"),
    ],
    ids=["Linux", "Windows"],
)
def test_the_wheel_comes_before_a_toolkit(install, wheel, other, toolkit):
    *usable, _ = install(f"site/nvidia/cuda_nvrtc/{wheel}", f"toolkit/{toolkit}", f"site/nvidia/cuda_nvrtc/{other}")
    assert list(nvrtc.candidates()) == usable


def test_a_missing_or_damaged_library_is_named_with_the_remedy(install):
    with pytest.raises(WorkerError, match=r"is not installed.*pip install '\.\[cuda\]'"):
        nvrtc.load.__wrapped__()
    install("toolkit/lib64/libnvrtc.so.12")
    with pytest.raises(WorkerError, match=r"cannot be loaded from .*libnvrtc\.so\.12.*pip install '\.\[cuda\]'"):
        nvrtc.load.__wrapped__()
