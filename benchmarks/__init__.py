"""shardctl's speed beside llama.cpp's. Run `python -m benchmarks --help`."""
