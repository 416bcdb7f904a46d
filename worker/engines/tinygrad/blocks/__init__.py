"""The kernels that each kind of block launches.

A block takes the normalised hidden state, and returns its output, added to the residual if it is given one.
"""
