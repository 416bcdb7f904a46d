"""Guessing the next tokens of an answer, so that one step can verify several. docs/speculation.md is the manual."""
