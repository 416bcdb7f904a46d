"""The broker's decisions, without I/O: messages and the time come in, effects go out."""
