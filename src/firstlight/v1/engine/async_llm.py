"""Where scripts written for vLLM look for these names."""

from firstlight.offline.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
