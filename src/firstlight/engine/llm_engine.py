"""Where scripts written for vLLM look for these names."""

from firstlight.offline.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
