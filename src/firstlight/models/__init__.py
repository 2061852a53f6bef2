"""Model definitions, written against the op interface."""
