"""The worker: holds some layers of a model and computes the steps that the broker sends."""
