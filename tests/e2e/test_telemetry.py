"""Metrics, request ids and tracing."""

import subprocess
import time

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.case import GROW, GatewayCase
from tests.support.keys import bearer, jwt_settings
from tests.support.servers import program
from tests.support.workers import b64, envelope, picture


class Telemetry(GatewayCase):
    def test_metrics(self):
        promtool = program("promtool")
        worker = self.worker(lambda call: call.reply(envelope({"x_base64": b64(picture(84))})))
        limit = {"per_second": 0.01, "burst": 2}
        self.start_pool(worker, metrics=True, jwt=jwt_settings(self.folder), rate_limit=limit)
        for headers in (bearer(sub="someone"), {}, {}):
            self.post(headers=headers)
        self.http.request("MADEUP", "/made/up")
        text = self.http.get("/metrics").text
        for sample in (
            f'requests_total{{method="POST",outcome="ok",route="{GROW}",status="200"}} 1.0',
            'auth_failures_total{reason="no_token"} 1.0',
            f'rate_limited_total{{route="{GROW}"}} 1.0',
            'queue_wait_seconds_count{upstream="default"} 1.0',
            'upstream_duration_seconds_count{upstream="default"} 1.0',
            'workers_up{upstream="default"} 1.0',
            "images_stored_total 1.0",
            "image_stored_bytes_total 100.0",
        ):
            self.assertIn(f"hairproxy_{sample}\n", text)
        self.assertIn("process_resident_memory_bytes", text)
        self.assertNotRegex(text.lower(), r"127\.0|someone|made")
        checked = subprocess.run(
            [promtool, "check", "metrics"], input=text, capture_output=True, text=True
        )
        self.assertEqual(checked.returncode, 0, checked.stderr)
        for name in ("X-Forwarded-For", "Forwarded", "X-Real-IP", "X-Forwarded-Proto"):
            self.assertEqual(
                self.http.get("/metrics", headers={name: "127.0.0.1"}).status_code, 404
            )

    def test_request_ids_and_trace_context(self):
        worker = self.worker()
        self.start_edge(worker)
        parent = f"00-{'a' * 32}-{'b' * 16}-01"
        sent = {"X-Request-Id": "mine-1", "traceparent": parent, "tracestate": "k=v"}
        self.assertEqual(self.http.get("/x", headers=sent).headers["x-request-id"], "mine-1")
        self.assertEqual({name: worker.calls[-1].headers[name] for name in sent}, sent)
        self.assertEqual(self.gateway.line("mine-1")["trace_id"], "a" * 32)
        sent |= {"X-Request-Id": 'a "b', "traceparent": parent.replace("a", "0")}
        given = self.http.get("/x", headers=sent).headers["x-request-id"]
        got = worker.calls[-1].headers
        self.assertRegex(given, r"^[0-9a-f-]{36}$")
        self.assertEqual((got["x-request-id"], got["tracestate"]), (given, None))
        self.assertRegex(got["traceparent"], r"^00-(?!0{32})[0-9a-f]{32}-[0-9a-f]{16}-01$")

    def test_spans_are_exported(self):
        collector = self.worker(lambda call: call.reply(b"", kind="application/x-protobuf"))
        bad = self.worker(lambda call: call.reply(status=500))
        good = self.worker(lambda call: (time.sleep(0.05), call.reply()))
        self.start_pool(bad, good, tracing={"otlp_endpoint": collector.url, "sample_ratio": 0})
        self.until_health(workers_online=2)
        self.post(headers={"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})
        self.gateway.stop()
        self.assertEqual({call.target for call in collector.calls}, {"/v1/traces"})
        batches = [ExportTraceServiceRequest.FromString(call.body) for call in collector.calls]
        spans = [span for one in batches for span in one.resource_spans[0].scope_spans[0].spans]
        self.assertEqual([span.name for span in spans], ["queue wait", "attempt"] * 2 + ["request"])
        *children, request = spans
        self.assertEqual({span.trace_id.hex() for span in spans}, {"a" * 32})
        self.assertEqual({span.parent_span_id for span in children}, {request.span_id})
        self.assertEqual(request.parent_span_id.hex(), "b" * 16)
        self.assertIn(children[-1].span_id.hex(), good.calls[0].headers["traceparent"])
        self.assertApproximates(request.end_time_unix_nano / 1e9, time.time(), 60)
