"""The Python API: LLM, LLMEngine, AsyncLLM and their results."""
