"""The kernels that run a program: native, PyTorch and Triton."""
