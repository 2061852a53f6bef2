"""The numbers of /metrics, as `get_metrics` returns them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from firstlight.engine.core import Engine
from firstlight.engine.readings import counters, gauges, split_counters, split_gauges


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    """A counter for each position, such as that of a draft token."""

    values: list[int]


@dataclass
class Histogram(Metric):
    """`buckets` has, for each bound, the count of values up to it."""

    count: int
    sum: float
    buckets: dict[str, int]


def read_metrics(model_name: str, engines: list[Engine]) -> Iterator[Metric]:
    for index, engine in enumerate(engines):
        labels = {"model_name": model_name, "engine": str(index)}
        yield from (Gauge(f"vllm:{name}", labels, float(value)) for name, value in gauges(engine).items())
        yield from (Counter(f"vllm:{name}", labels, int(value)) for name, value in counters(engine).items())
        for (name, label), values in split_gauges(engine).items():
            yield from (Gauge(f"vllm:{name}", labels | {label: key}, float(values[key])) for key in list(values))
        for (name, label), values in split_counters(engine).items():
            if label == "position":
                yield Vector(f"vllm:{name}", labels, list(map(int, values.values())))
            else:
                yield from (Counter(f"vllm:{name}", labels | {label: key}, int(values[key])) for key in list(values))
        for name, histogram in engine.stats.histograms.items():
            bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
            buckets = dict(zip(bounds, accumulate(histogram.counts), strict=True))
            yield Histogram(f"vllm:{name}", labels, buckets["+Inf"], histogram.total, buckets)
