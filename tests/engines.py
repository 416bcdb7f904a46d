"""Which engines the tests can use here."""

import os
from functools import cache

import pytest

from shardctl import ShardctlError
from shardctl.worker.engines import create_engine

ENGINES = ("cpu", "mlx", "tinygrad")


@cache
def _problem(engine):
    try:
        create_engine(engine, None, 1)
    except ShardctlError as error:
        return str(error)
    return None


def need(engine):
    """Skip with the reason if the engine cannot run here. CI sets the variable, so that it skips none."""
    if problem := _problem(engine):
        (pytest.fail if os.environ.get("SHARDCTL_TEST_EVERYTHING") else pytest.skip)(problem)
    return engine
