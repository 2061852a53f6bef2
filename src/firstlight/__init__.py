"""An LLM inference and serving engine that takes vLLM's interface, and starts.

`__all__` is the public Python surface, with the modules that docs/python.md lists, which hold it at vLLM's paths.
Names load on first use, so that `firstlight doctor` runs even where the engine's dependencies are broken.
"""

import importlib
from typing import TYPE_CHECKING, Any

from firstlight.version import __version__

if TYPE_CHECKING:
    from firstlight.config.lora import LoRARequest
    from firstlight.config.pooling_params import PoolingParams
    from firstlight.config.sampling import BeamSearchParams, RequestOutputKind, SamplingParams
    from firstlight.config.structure import StructuredOutputsParams
    from firstlight.errors import EngineError, FirstlightError, RequestError, StartError
    from firstlight.offline.async_llm import AsyncLLM, AsyncLLMEngine
    from firstlight.offline.engine_args import AsyncEngineArgs, EngineArgs
    from firstlight.offline.llm import LLM
    from firstlight.offline.llm_engine import LLMEngine
    from firstlight.offline.outputs import (
        BeamSearchOutput,
        BeamSearchSequence,
        CompletionOutput,
        Logprob,
        RequestOutput,
    )
    from firstlight.offline.pooling_outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingOutput,
        PoolingRequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from firstlight.offline.prompts import PromptType, TextPrompt, TokensPrompt

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineError",
    "FirstlightError",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StartError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]
_NAMES = {
    "config.lora": "LoRARequest",
    "config.pooling_params": "PoolingParams",
    "config.sampling": "BeamSearchParams RequestOutputKind SamplingParams",
    "config.structure": "StructuredOutputsParams",
    "errors": "EngineError FirstlightError RequestError StartError",
    "offline.async_llm": "AsyncLLM AsyncLLMEngine",
    "offline.engine_args": "AsyncEngineArgs EngineArgs",
    "offline.llm": "LLM",
    "offline.llm_engine": "LLMEngine",
    "offline.outputs": "BeamSearchOutput BeamSearchSequence CompletionOutput Logprob RequestOutput",
    "offline.pooling_outputs": "ClassificationOutput ClassificationRequestOutput EmbeddingOutput "
    "EmbeddingRequestOutput PoolingOutput PoolingRequestOutput ScoringOutput ScoringRequestOutput",
    "offline.prompts": "PromptType TextPrompt TokensPrompt",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}
_MODULES = ("inputs", "outputs", "pooling_params", "sampling_params")  # `import vllm` alone makes these attributes


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"firstlight.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'firstlight' has no attribute {name!r}")
    return getattr(importlib.import_module(f"firstlight.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
