"""The op interface, its NumPy reference and the back ends."""
