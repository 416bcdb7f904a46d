"""What an operator asks of the models that takes several steps: `load` and `plan`."""
