"""The broker's use of checkpoints: describing them, and relaying their weights."""
