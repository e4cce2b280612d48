"""A collector that receives OTLP traces over gRPC and HTTP, and a reader of Prometheus metrics."""

import contextlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import httpx
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families


class Collector(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        exports = []
        self.exports = exports

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                exports.append(otlp.ExportTraceServiceRequest.FromString(body))
                self.send_response_only(200)
                self.end_headers()

        web = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=web.serve_forever, daemon=True).start()
        self.callback(web.shutdown)
        server = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, server)
        self.http_url = f"http://127.0.0.1:{web.server_port}"
        self.grpc_url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        self.callback(server.stop, None)

    def Export(self, request, context):  # noqa: N802 - named by the .proto
        self.exports.append(request)
        return otlp.ExportTraceServiceResponse()

    def spans(self, trace_id):
        """Each span of a trace, with its service's name."""
        found = []
        for export in list(self.exports):
            for group in export.resource_spans:
                attributes = {each.key: each.value for each in group.resource.attributes}
                service = attributes["service.name"].string_value
                for scope in group.scope_spans:
                    found += [(service, span) for span in scope.spans if span.trace_id == trace_id]
        return found


def scrape(url, http=httpx):
    """Each metric's samples, summed over their labels."""
    totals = Counter()
    for family in text_string_to_metric_families(http.get(url, timeout=60).raise_for_status().text):
        for sample in family.samples:
            totals[sample.name] += sample.value
    return totals
