"""The vocabulary that kernels are written in, and the only place where instruction sets appear.

Every word gives the same bits on every target.
"""
