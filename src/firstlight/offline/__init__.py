"""The Python API: LLM and its results."""
