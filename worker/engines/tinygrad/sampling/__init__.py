"""Sampling on the device, with the noise and the rules of `worker/sampling/host_sampler.py`.

One kernel divides a row of logits among many groups, and summarises each block of it (`summary.py`). In a second, one
group picks the token, and reads only those blocks again that their summaries do not rule out (`pick.py`).
"""
