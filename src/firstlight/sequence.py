"""Where scripts written for older releases of vLLM look for this name."""

from firstlight.offline.outputs import Logprob

__all__ = ["Logprob"]
