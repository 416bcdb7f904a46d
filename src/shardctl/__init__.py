"""Run a language model across several ordinary machines as if they were one."""
