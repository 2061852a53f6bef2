"""Where scripts written for vLLM look for these names."""

from firstlight.config.pooling_params import PoolingParams

__all__ = ["PoolingParams"]
