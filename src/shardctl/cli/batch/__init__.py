"""The parts of `shardctl batch`. `runner` takes lines from `prompts`, through `answerer`, to `output`."""
