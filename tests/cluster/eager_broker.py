"""`shardctl broker`, which fills the pipeline with drafts whether or not that pays on this machine."""

from shardctl.broker.core.placement import draft_placer
from shardctl.broker.core.planning.depth import Depth
from shardctl.broker.core.serving import speculator
from shardctl.cli import main


def eager(times, streams, chances, cost=None, depth=None):
    """The draft model always seems faster than look-up."""
    return Depth(rows=4, windows=times.stage_count, speed=2 if cost else 1)


if __name__ == "__main__":
    speculator.best_depth = speculator.rate = eager
    draft_placer._PATIENCE_SECONDS = 60  # nor does it give up on a draft model that a busy machine holds up
    main()
