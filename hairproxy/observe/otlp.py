"""Exports finished spans. They are built after the fact, so no implicit context is involved."""

import time

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from hairproxy.config.schema import Tracing
from hairproxy.trace import Span, Trace

TRACES_PATH = "/v1/traces"
_SCOPE = InstrumentationScope("hairproxy")
_KINDS = {"queue wait": SpanKind.INTERNAL, "attempt": SpanKind.CLIENT}


class Exporter:
    def __init__(self, settings: Tracing) -> None:
        endpoint = str(settings.otlp_endpoint).removesuffix(TRACES_PATH) + TRACES_PATH
        self._resource = Resource.create({"service.name": "hairproxy"}).merge(
            OTELResourceDetector().detect()
        )
        # Its queue is bounded, and its own thread does the sending.
        self._processor = BatchSpanProcessor(
            OTLPSpanExporter(endpoint, timeout=3), max_queue_size=8192, schedule_delay_millis=1000
        )

    def export(self, trace: Trace, request: Span) -> None:
        """The spans' times are monotonic, and the request's has just ended."""
        offset = time.time() - request.ended

        def context(span_id: bytes) -> SpanContext:
            return SpanContext(int(trace.id, 16), int(span_id, 16), False, TraceFlags(1))

        children = [(span, request.id) for span in trace.spans or ()]
        for span, parent in [*children, (request, trace.parent)]:
            self._processor.on_end(
                ReadableSpan(
                    span.name,
                    context(span.id),
                    context(parent) if parent else None,
                    self._resource,
                    span.attributes,
                    kind=_KINDS.get(span.name, SpanKind.SERVER),
                    status=Status(StatusCode.ERROR if span.failed else StatusCode.UNSET),
                    start_time=int((span.started + offset) * 1e9),
                    end_time=int((span.ended + offset) * 1e9),
                    instrumentation_scope=_SCOPE,
                )
            )

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._processor.shutdown()  # type: ignore[no-untyped-call]
