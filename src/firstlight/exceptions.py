"""vLLM's names for firstlight's errors."""

from firstlight.errors import FirstlightError, RequestError

VLLMError = FirstlightError
VLLMValidationError = RequestError
