"""Where scripts written for vLLM look for these names."""

from firstlight.offline.async_llm import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
