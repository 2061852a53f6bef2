"""Where scripts written for vLLM look for these names."""

from firstlight.offline.engine_args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
