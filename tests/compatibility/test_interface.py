"""The names, commands and routes of each release."""

import pytest

from tests.compatibility import interface
from tests.compatibility.recordings import cases, changes, field_types, type_changes
from tests.exhaustive import matrix

# These change how fast an answer comes, and nothing in it.
CHANGED_DEFAULTS = {"/shardctl run/--workers/default was 2, and is None"}


def test_exported_names_and_signatures(release):
    assert changes(release.read("exports"), interface.describe_exports()) == []


def test_attributes_of_a_local_cluster(release, tiny_cluster):
    assert changes(release.read("local-cluster"), interface.describe_attributes(tiny_cluster)) == []


def test_fields_of_the_clients_status(release, client):
    assert type_changes(release.read("status"), field_types(client.status())) == []


def test_commands_and_flags(release):
    found = changes(release.read("commands"), interface.describe_commands())
    assert [change for change in found if change not in CHANGED_DEFAULTS] == []


@matrix(("release", "command"), cases("json-output"), ids=str)
def test_json_output(release, command, processes, tiny_cluster):
    today = interface.describe_json_output(processes, tiny_cluster, command)
    assert type_changes(release.read("json-output")[command], today) == []


@pytest.mark.parametrize(("release", "route"), cases("routes"), ids=str)
def test_route(release, route, tiny_cluster):
    recorded = release.read("routes")[route]
    today = interface.describe_route(tiny_cluster, route, recorded["body"])
    assert (today["status"], today["type"]) == (recorded["status"], recorded["type"])
    assert type_changes(recorded["fields"], today["fields"]) == []


def test_metrics(release, tiny_cluster):
    assert changes(release.read("metrics"), interface.describe_metrics(tiny_cluster)) == []
