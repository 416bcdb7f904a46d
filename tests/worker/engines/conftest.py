import pytest

from tests.engines import ENGINES, need


@pytest.fixture(params=ENGINES)
def engine(request):
    return need(request.param)
