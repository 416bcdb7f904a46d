"""A seed gives the tokens and log-probabilities that it gave in each release, bit for bit."""

import pytest

from tests.compatibility.answers import answer, cluster_without_a_model, serving_smol
from tests.compatibility.recordings import cases, changes
from tests.exhaustive import matrix


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_without_a_model(tmp_path_factory.mktemp("answers")) as processes:
        yield processes


@matrix(("release", "dtype"), cases("answers"), ids=str)
def test_seeded_answers_of_smollm2(release, dtype, cluster):
    recorded = release.read("answers")[dtype]
    with serving_smol(cluster, dtype, recorded["revision"]) as client:
        today = [answer(client, request) for request in recorded["requests"]]
    assert changes(recorded["answers"], today) == []
