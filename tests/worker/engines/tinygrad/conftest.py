import pytest

from tests.engines import need


@pytest.fixture(autouse=True)
def _needs_tinygrad():
    need("tinygrad")
