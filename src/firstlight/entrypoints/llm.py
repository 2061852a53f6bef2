"""Where scripts written for vLLM look for these names."""

from firstlight.offline.llm import LLM

__all__ = ["LLM"]
