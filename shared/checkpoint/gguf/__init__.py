"""Checkpoints as llama.cpp saves them."""
