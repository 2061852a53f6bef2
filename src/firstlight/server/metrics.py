"""GET /metrics: the engine's counts in Prometheus form, under vLLM's names."""

import time
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from firstlight.engine.core import Engine
from firstlight.engine.readings import counters, gauges, split_counters, split_gauges
from firstlight.ir.state import BLOCK_TOKENS
from firstlight.startup.memory import MemoryPlan

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
LABELS = ["model_name", "engine"]


def _about(name: str) -> str:
    return name.replace("_", " ").capitalize() + "."


class _EngineCollector(Collector):
    def __init__(self, model_name: str, engines: list[Engine], memory: MemoryPlan) -> None:
        self._memory = memory
        self._engines = [([model_name, str(index)], engine) for index, engine in enumerate(engines)]

    def collect(self) -> Iterator[Metric]:
        for kind, read in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            readings = [(labels, read(engine)) for labels, engine in self._engines]
            for name in readings[0][1]:
                family = kind(f"vllm:{name}", _about(name), labels=LABELS)
                for labels, values in readings:
                    family.add_metric(labels, values[name])
                yield family
        yield from (*self._split(), self._rejections(), self._cache_settings(), *self._adapters())
        names = {name: name for name in self._engines[0][1].stats.histograms}
        for shown, name in (names | {"time_per_output_token_seconds": "inter_token_latency_seconds"}).items():
            yield self._histogram(shown, name)

    def _split(self) -> Iterator[Metric]:
        for kind, read in ((GaugeMetricFamily, split_gauges), (CounterMetricFamily, split_counters)):
            readings = [(labels, read(engine)) for labels, engine in self._engines]
            for name, label in readings[0][1]:
                family = kind(f"vllm:{name}", _about(name), labels=[*LABELS, label])
                for labels, values in readings:
                    for part, value in values[name, label].items():
                        family.add_metric([*labels, part], value)
                yield family

    def _rejections(self) -> Metric:
        (model_name, _), engine = self._engines[0]
        about = "Requests that a limit of the queue turned away."
        family = CounterMetricFamily("vllm:admission_rejections", about, labels=["model_name", "reason"])
        for reason, count in engine.stats.rejections.items():
            family.add_metric([model_name, reason], count)
        return family

    def _cache_settings(self) -> Metric:
        limits = self._engines[0][1].scheduler.limits  # every replica has the same
        settings = {
            "block_size": BLOCK_TOKENS,
            "num_gpu_blocks": max(limits.blocks.values(), default=0),
            "enable_prefix_caching": limits.prefix_caching,
            "kv_cache_size_tokens": self._memory.cache_tokens,
            "kv_cache_max_concurrency": self._memory.concurrency,
        }
        family = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's settings.", labels=[*LABELS, *settings])
        for labels, _ in self._engines:
            family.add_metric([*labels, *map(str, settings.values())], 1)
        return family

    def _adapters(self) -> Iterator[Metric]:
        """Gateways route by its labels. The value is the time, by which they find the newest."""
        engines, labels = [engine for _, engine in self._engines], ["running_lora_adapters", "waiting_lora_adapters"]
        if count := engines[0].adapters.count:
            family = GaugeMetricFamily("vllm:lora_requests_info", "The adapters in use.", labels=["max_lora", *labels])
            names = ({name for own in engines for name in own.adapter_names(running)} for running in (True, False))
            family.add_metric([str(count), *(",".join(sorted(own)) for own in names)], time.time())
            yield family

    def _histogram(self, shown: str, name: str) -> Metric:
        family = HistogramMetricFamily(f"vllm:{shown}", _about(shown), labels=LABELS)
        for labels, engine in self._engines:
            histogram = engine.stats.histograms[name]
            bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
            family.add_metric(labels, list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.total)
        return family


def render_metrics(model_name: str, engines: list[Engine], memory: MemoryPlan) -> bytes:
    registry = CollectorRegistry()
    registry.register(_EngineCollector(model_name, engines, memory))
    ProcessCollector(registry=registry)
    return generate_latest(registry)
