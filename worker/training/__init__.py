"""A stage of a training job: its part of the adapter, its optimiser, and what it needs of an engine."""
