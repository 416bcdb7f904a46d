"""Which tests `make test` leaves to `make test-all`: the slow variations of something that it already tests."""

import pytest

exhaustive = pytest.mark.exhaustive
# Left out even of `make test-all`.
needs_device = pytest.mark.needs_device


def quick_among(values, quick):
    """The `params` of a fixture, of which only those in `quick` are not exhaustive."""
    return [pytest.param(value, marks=() if value in quick else exhaustive) for value in values]


def matrix(names, cases, quick=None, **options):
    """Like `pytest.mark.parametrize`, but only the cases in `quick` are not exhaustive. By default that is the first.

    Where two are stacked, a combination is quick only if both of its cases are.
    """
    cases = list(cases)
    quick = cases[:1] if quick is None else quick
    assert all(case in cases for case in quick), f"{quick} are not all among {cases}"

    def marked(case):
        values = [case] if isinstance(names, str) else case
        return pytest.param(*values, marks=() if case in quick else exhaustive)

    return pytest.mark.parametrize(names, list(map(marked, cases)), **options)
