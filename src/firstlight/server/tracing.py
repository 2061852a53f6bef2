"""One OpenTelemetry span a request, with vLLM's attribute names. Prompts and replies are never included."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

if TYPE_CHECKING:
    from firstlight.engine.async_engine import OutputStream

EXPORT_SECONDS = 2


def _exporter(endpoint: str) -> SpanExporter:
    usual = "http/protobuf" if endpoint.rstrip("/").endswith("/v1/traces") else "grpc"
    if os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", usual) == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(
            endpoint.removeprefix("grpc://"), not endpoint.startswith("https"), timeout=EXPORT_SECONDS
        )
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter(endpoint, timeout=EXPORT_SECONDS)


def _attributes(outputs: "OutputStream") -> dict[str, str | float]:
    first, timelines = outputs.requests[0], outputs.timelines
    attributes: dict[str, str | float] = {
        "gen_ai.request.id": first.id,
        "gen_ai.usage.prompt_tokens": sum(len(request.prompt.tokens) for request in outputs.requests),
        "gen_ai.usage.completion_tokens": outputs.generated,
        "gen_ai.request.max_tokens": first.max_tokens,
        **{f"gen_ai.request.{name}": getattr(first.params, name) for name in ("temperature", "top_p", "n")},
    }
    if timelines:
        attributes["gen_ai.latency.time_in_queue"] = min(item.scheduled for item in timelines) - first.arrived
        attributes["gen_ai.latency.time_to_first_token"] = min(item.first_token for item in timelines) - first.arrived
        attributes["gen_ai.latency.e2e"] = max(item.last_token for item in timelines) - first.arrived
    return attributes


class Tracer:
    def __init__(self, endpoint: str, model_name: str) -> None:
        named = {} if os.environ.get("OTEL_SERVICE_NAME") else {"service.name": "firstlight"}
        self._provider = TracerProvider(resource=Resource.create(named))
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer, self._model_name = self._provider.get_tracer("firstlight"), model_name

    @contextmanager
    def span(self, headers: dict[str, str], outputs: "OutputStream") -> Iterator[None]:
        span = self._tracer.start_span(
            "llm_request", TraceContextTextMapPropagator().extract(headers), trace.SpanKind.SERVER
        )
        try:
            yield
        finally:
            span.set_attributes(_attributes(outputs) | {"gen_ai.response.model": self._model_name})
            if outputs.unfinished or outputs.error:
                span.set_status(trace.StatusCode.ERROR, "failed" if outputs.error else "the client left")
            span.end()

    def close(self) -> None:
        self._provider.shutdown()
