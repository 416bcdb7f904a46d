"""The comparisons that the other tests here rely on."""

from tests.compatibility.recordings import RELEASES, changes, field_types, type_changes


def test_the_first_release_is_recorded():
    assert "14f6e21" in map(str, RELEASES)


def test_only_a_new_key_is_not_a_change():
    recorded = {"a": [{"b": 1}]}
    assert changes(recorded, {"a": [{"b": 1, "new": 2}], "new": 3}) == []
    assert changes(recorded, {"a": [{}]}) == ["/a/0/b is gone"]
    assert changes(recorded, {"a": [{"b": 2}]}) == ["/a/0/b was 1, and is 2"]
    assert changes(recorded, {"a": [{"b": True}]}) == ["/a/0/b was 1, and is True"]
    assert changes(recorded, {"a": [{"b": 1}, 2]}) == ["/a was [{'b': 1}], and is [{'b': 1}, 2]"]


def test_a_field_keeps_its_type_unless_it_was_always_null():
    recorded = field_types([{"a": None, "b": None}, {"a": 1, "b": None}])
    assert type_changes(recorded, field_types([{"a": 2, "b": "text", "new": 3}])) == []
    assert type_changes(recorded, field_types([{"a": 2.0}])) == ["/*/a was int, and is float", "/*/b is gone"]
