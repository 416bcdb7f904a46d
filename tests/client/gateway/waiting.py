import contextlib

import httpx

from tests.processes import wait_until


def models_of(http):
    return {model["id"]: model for model in http.get("/status").json()["models"]}


@contextlib.contextmanager
def connect(url, **options):
    """Once the gateway answers."""

    def is_up():
        with contextlib.suppress(httpx.TransportError):
            return client.get("/health").is_success

    with httpx.Client(base_url=url, timeout=60, trust_env=False, **options) as client:
        wait_until(is_up)
        yield client
