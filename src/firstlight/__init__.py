"""An LLM inference and serving engine that takes vLLM's interface, and starts.

`__all__` is the whole public Python surface. Names load on first use, so that `firstlight doctor` runs even
where the engine's dependencies are broken.
"""

import importlib
from typing import TYPE_CHECKING, Any

from firstlight.version import __version__

if TYPE_CHECKING:
    from firstlight.config.sampling import SamplingParams
    from firstlight.config.structure import StructuredOutputsParams
    from firstlight.errors import EngineError, FirstlightError, RequestError, StartError
    from firstlight.offline.llm import LLM
    from firstlight.offline.outputs import CompletionOutput, Logprob, RequestOutput

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineError",
    "FirstlightError",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StartError",
    "StructuredOutputsParams",
    "__version__",
]
_HOMES = {
    "StructuredOutputsParams": "config.structure",
    "LLM": "offline.llm",
    "SamplingParams": "config.sampling",
    **dict.fromkeys(("CompletionOutput", "Logprob", "RequestOutput"), "offline.outputs"),
    **dict.fromkeys(("EngineError", "FirstlightError", "RequestError", "StartError"), "errors"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'firstlight' has no attribute {name!r}")
    return getattr(importlib.import_module(f"firstlight.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
