"""The arithmetic of a step, as expressions that tinygrad compiles."""
