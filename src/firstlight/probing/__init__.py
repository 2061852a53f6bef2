"""Runs kernels against the reference, and chooses among those that pass."""
