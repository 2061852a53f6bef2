"""Where scripts written for vLLM look for these names."""

from firstlight.offline.tokenizer_loading import get_tokenizer

__all__ = ["get_tokenizer"]
