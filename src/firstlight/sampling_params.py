"""The module in which scripts written for vLLM look for these classes."""

from firstlight.config.sampling import SamplingParams
from firstlight.config.structure import StructuredOutputsParams

GuidedDecodingParams = StructuredOutputsParams

__all__ = ["GuidedDecodingParams", "SamplingParams", "StructuredOutputsParams"]
