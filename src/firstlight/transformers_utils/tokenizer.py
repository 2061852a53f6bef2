"""Where scripts written for older releases of vLLM look for this name."""

from firstlight.offline.tokenizer_loading import get_tokenizer

__all__ = ["get_tokenizer"]
