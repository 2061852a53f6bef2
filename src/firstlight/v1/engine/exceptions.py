"""vLLM's name for the error of an engine that has stopped."""

from firstlight.errors import EngineError

EngineDeadError = EngineError
