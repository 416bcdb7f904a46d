"""Getting at the tensors of a checkpoint."""
