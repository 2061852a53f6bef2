"""A path that scripts written for vLLM import from."""
