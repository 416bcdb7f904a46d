"""Models as data: their layers, their families, and the shards that they are cut into."""
