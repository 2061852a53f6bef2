"""Where scripts written for vLLM look for these names."""

from firstlight.offline.outputs import Logprob

__all__ = ["Logprob"]
