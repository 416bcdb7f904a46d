"""A worker's decisions, without I/O: which shards to hold, and what each step's answer is."""
