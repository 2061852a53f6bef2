"""Where scripts written for vLLM look for these names."""

from firstlight.offline.metrics import Counter, Gauge, Histogram, Metric, Vector

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]
