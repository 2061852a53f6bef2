"""Rewrites of a program, from what a model states to what a rank runs."""
