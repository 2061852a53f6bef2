"""What a model is written in: ops, their NumPy reference, kinds of state, and the passes over them."""
