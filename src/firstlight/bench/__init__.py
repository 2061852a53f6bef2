"""Measures an OpenAI-compatible server from the outside."""
