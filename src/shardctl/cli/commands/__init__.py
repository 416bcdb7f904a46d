"""The commands. Each is a function: its docstring is its help, and it imports what is heavy only when it runs."""
