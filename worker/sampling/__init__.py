"""Picking tokens from logits."""
