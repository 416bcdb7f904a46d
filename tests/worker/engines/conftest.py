import pytest

from tests.engines import ENGINES, need
from tests.exhaustive import quick_among


@pytest.fixture(params=quick_among(ENGINES, ["cpu"]))
def engine(request):
    """Each engine in turn. `make test` takes only `cpu`, unless a test lists the engines itself."""
    return need(request.param)
