from array import array

import pytest

from shardctl.broker.core.speculation.lookup import look_up


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        pytest.param([1, 2, 3, 4], [], id="no match"),
        pytest.param([1, 5, 6, 1], [], id="one token is no match"),
        pytest.param([1, 2, 7, 8, 9, 1, 2], [7, 8, 9], id="what followed"),
        pytest.param([1, 2, 7, 0, 1, 2, 8, 0, 5, 1, 2], [8, 0, 5], id="the latest"),
        pytest.param([3, 1, 2, 7, 0, 1, 2, 8, 3, 1, 2], [7, 0, 1], id="the longest"),
        pytest.param([1, 2, 1, 2], [1, 2, 1], id="a repetition goes on"),
        pytest.param([256, 512, 0, 9, 1, 2], [], id="bytes that straddle tokens"),
    ],
)
def test_look_up(tokens, expected):
    assert [draft.token for draft in look_up(array("i", tokens), 3)] == expected
