"""What the broker does with the tiles of pictures, in the simulator."""

import pytest

from shardctl.broker.core.pictures import tile_cache
from shardctl.shared.errors import OverloadedError, WorkerError
from shardctl.shared.models.support import Limits
from tests.simulator.directed import cached_tokens, complete, generate, longest_pause, prompt, reach, ready
from tests.simulator.pictures import MAX_ROWS, PLACEHOLDER, POISONED, Picture

TOWERS = pytest.mark.parametrize("kind", ["causal tower", "bidirectional tower"])
# Twenty tokens, a picture, and five more.
PROMPT = (*prompt(20), *[PLACEHOLDER] * MAX_ROWS, *prompt(5))


def showing(content):
    return (Picture(20, MAX_ROWS, content),)


@TOWERS
def test_two_pictures_of_one_size_share_only_the_text_before_them(kind):
    cluster = ready(2, kind=kind)
    client = cluster.start_client()
    hits = [cached_tokens(cluster, client, PROMPT, pictures=showing(content)) for content in (0, 1, 0)]
    assert hits == [0, 20, len(PROMPT) - 1]
    assert len(cluster.encoded_tiles) == 2


def test_a_picture_is_encoded_once_for_many_requests_without_the_prefix_cache_and_through_a_failover():
    cluster = ready(2, kind="causal tower")
    client = cluster.start_client()
    answers = [generate(client, 40, PROMPT, pictures=showing(0), prefix_cache=False, seed=seed) for seed in range(3)]
    reach(cluster, 5, *answers)
    cluster.stages[0].kill()
    complete(cluster, *answers)
    assert (cluster.status().totals.failovers, len(cluster.encoded_tiles)) == (1, 1)


def test_a_tile_whose_rows_were_dropped_is_still_found_in_the_prefix_cache(monkeypatch):
    monkeypatch.setattr(tile_cache, "_MAX_BYTES", 4 * MAX_ROWS)
    cluster = ready(2, kind="causal tower")
    client = cluster.start_client()
    hits = [cached_tokens(cluster, client, PROMPT, pictures=showing(content)) for content in (0, 1, 0)]
    assert (hits[-1], len(cluster.encoded_tiles)) == (len(PROMPT) - 1, 2)
    cached_tokens(cluster, client, PROMPT, pictures=showing(0), prefix_cache=False)
    assert len(cluster.encoded_tiles) == 3


def test_a_stream_goes_on_between_the_tiles_of_another_request():
    cluster = ready(1, kind="causal tower", draft="off")
    stream = generate(cluster.start_client(), 200)
    reach(cluster, 3, stream)
    pictures = tuple(Picture(4 * index, 4, index) for index in range(8))
    complete(cluster, generate(cluster.start_client(), 1, [PLACEHOLDER] * 33, pictures=pictures), stream)
    one_tile = 20 * cluster.setup.step_seconds
    assert one_tile < longest_pause(stream) < 1.5 * one_tile


def test_streams_leave_room_in_a_step_for_a_tile_that_must_be_whole():
    cluster = ready(1, kind="bidirectional tower", limits=(Limits(step_tokens=4, sampled_rows=4),), draft="off")
    streams = [generate(cluster.start_client(), 900, seed=seed) for seed in range(3)]
    reach(cluster, 3, *streams)
    complete(cluster, generate(cluster.start_client(), 1, PROMPT, pictures=showing(0)))
    assert not any(stream.is_over for stream in streams)


def test_a_picture_that_brings_workers_down_fails_alone():
    cluster = ready(4, stages=1, kind="causal tower")
    client = cluster.start_client()
    poisoned = generate(client, 5, PROMPT, pictures=showing(POISONED))
    cluster.finish(poisoned)
    assert isinstance(poisoned.error, WorkerError)
    assert cluster.status().totals.failovers == 2
    complete(cluster, generate(client, 5, PROMPT, pictures=showing(0)))


def test_the_pixels_of_open_requests_are_bounded():
    cluster = ready(1, kind="causal tower", max_pixel_bytes=3)
    client = cluster.start_client()
    first, same, other = (generate(client, 30, PROMPT, pictures=showing(content)) for content in (0, 0, 1))
    complete(cluster, first, same)
    assert isinstance(other.error, OverloadedError)
    cluster.run_for(2)
    complete(cluster, generate(client, 1, PROMPT, pictures=showing(1)))
