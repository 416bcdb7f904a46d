"""The check of the `tinygrad` engine on a GPU: `python -m benchmarks.gpu`."""
