"""Training on the cpu engine: a pass forward and back through a shard, with a function for each block."""
