"""What NVIDIA's cards need beyond tinygrad: a compiler, and checks of the driver."""
