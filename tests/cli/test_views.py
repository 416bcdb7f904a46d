import msgspec
import pytest
from rich.console import Console

from shardctl.cli.views import shard_map
from shardctl.shared.protocol.progress import Progress
from shardctl.shared.protocol.status import ModelStatus, ShardStatus


def draw(model):
    console = Console(width=120)
    with console.capture() as capture:
        console.print(shard_map(msgspec.to_builtins(model)))
    return [line.rstrip() for line in capture.get().splitlines()]


@pytest.mark.parametrize(
    ("state", "progress", "shown"),
    [
        ("loading", None, "loading"),  # its worker has yet to report
        ("loading", Progress("compiling", 2, 9), "compiling kernels, 2 of 9"),
        ("ready", None, "3.00 MB"),
    ],
)
def test_a_shard_shows_its_size_only_once_it_is_ready(state, progress, shown):
    shard = ShardStatus("a", (0, 4), state, progress, weight_bytes=3_000_000, kv_bytes=0)
    model = ModelStatus("big", "loading", None, (shard,), layers=4, draft="small", draft_shard=shard)
    _, own_row, draft_row = draw(model)
    assert own_row.endswith(f"  {shown}")
    assert draft_row == f"  a  drafts with small  {shown}"
