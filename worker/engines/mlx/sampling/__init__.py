"""Sampling on the device, with the noise and the rules of `worker/sampling/host_sampler.py`."""
