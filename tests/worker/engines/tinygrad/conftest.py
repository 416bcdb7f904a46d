import pytest

from tests import simulated_gpu
from tests.engines import need


@pytest.fixture(autouse=True)
def _needs_tinygrad():
    need("tinygrad")


@pytest.fixture
def card():
    """The simulated card, in good order."""
    card = simulated_gpu.plug_in()
    before = vars(card).copy()
    card.counts.clear()
    yield card
    vars(card).update(before)


@pytest.fixture
def device(request):
    """By the test's parameter: tinygrad's "CPU", its emulator "PYTHON" as an sm_80, or the simulated card "CUDA"."""
    from tinygrad.helpers import DEV

    from shardctl.worker.engines.tinygrad import backend

    if request.param == "CUDA":
        request.getfixturevalue("card")
    DEV.value = "CPU;PYTHON::sm_80"
    with backend.compiling():
        yield request.param
