"""LoRA adapters as PEFT saves them, and how they fit a model."""
