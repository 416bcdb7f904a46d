"""The arithmetic of a step, as functions that Numba compiles."""
