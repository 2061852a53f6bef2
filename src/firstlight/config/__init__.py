"""vLLM's flags, files and variables, turned into frozen settings."""
