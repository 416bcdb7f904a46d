"""Training: MLX's autograd through the engine's own blocks."""
