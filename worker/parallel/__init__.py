"""The links between the ranks of a tensor-parallel stage."""
