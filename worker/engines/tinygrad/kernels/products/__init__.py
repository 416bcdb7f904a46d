"""The parts of the kernels behind `kernels/matrices.py`.

`layouts`, `runs` and `matrix` say how weights lie on the device and what they stand for. `rows` and `product` say what
a launch computes. `streaming` computes it for a few rows at a time, and `tiled` on tensor cores.
"""
