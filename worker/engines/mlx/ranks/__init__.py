"""Tensor parallelism over MLX's ring."""
