"""Where scripts written for vLLM look for these names."""

from firstlight.config.sampling import BeamSearchParams, RepetitionDetectionParams, RequestOutputKind, SamplingParams
from firstlight.config.structure import StructuredOutputsParams

GuidedDecodingParams = StructuredOutputsParams

__all__ = [
    "BeamSearchParams",
    "GuidedDecodingParams",
    "RepetitionDetectionParams",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]
