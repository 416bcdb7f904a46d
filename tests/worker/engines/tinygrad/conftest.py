import pytest

from shardctl.worker.engines import create_engine
from tests import simulated_gpu
from tests.engines import need


@pytest.fixture(autouse=True)
def _needs_tinygrad(request):
    if not request.config.getoption("--device"):  # a device that was named must work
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
    """By the test's parameter: tinygrad's "CPU", its emulator "PYTHON" as an sm_80, or the simulated card "CUDA".

    `--device` names one to take the simulated card's place.
    """
    from tinygrad.helpers import DEV

    from shardctl.worker.engines.tinygrad import backend

    if named := request.config.getoption("--device"):
        name = create_engine("tinygrad", named, 1).device.removesuffix(":0")
    else:
        name = request.param
        if name == "CUDA":
            request.getfixturevalue("card")
        DEV.value = "CPU;PYTHON::sm_80"
    with backend.compiling():
        yield name
