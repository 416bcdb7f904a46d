"""The intrinsics that kernels are written in, and the only place where instruction sets appear.

Every intrinsic gives the same bits on every target.
"""
