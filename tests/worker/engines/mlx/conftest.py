import gc

import pytest

from tests.engines import need


@pytest.fixture(autouse=True)
def _needs_mlx():
    need("mlx")


@pytest.fixture
def active_bytes(monkeypatch):
    """Exact, since MLX is kept from reusing a buffer that is a few pages too large."""
    import mlx.core as mx

    def measure():
        gc.collect()
        mx.synchronize()
        return mx.get_active_memory()

    mx.set_cache_limit(0)
    mx.clear_cache()
    monkeypatch.setattr(mx, "set_cache_limit", lambda limit: 0)
    return measure
