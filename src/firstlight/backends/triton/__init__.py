"""Triton kernels for the PyTorch back end. Each module that a chain names lists its KERNELS."""
