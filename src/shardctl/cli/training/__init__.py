"""The client's side of a training job: its data, its steps and its checkpoints."""
