"""Prometheus metrics. No label comes from a request, so there is a fixed number of series."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from gpusearch.service.limits import Load

_SECONDS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60
_COUNTS = 1, 2, 4, 8, 16, 32, 64, 128, 256


class Metrics:
    def __init__(self, load: Load) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "gpusearch", registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, (), "gpusearch", registry=registry)

        def histogram(name: str, meaning: str, edges: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(name, meaning, labels, "gpusearch", registry=registry, buckets=edges)

        self.requests = counter("requests", "Requests answered.", "path", "status")
        self.request_seconds = histogram("request_seconds", "Time to answer.", _SECONDS, "path")
        self.scan_probes = histogram("scan_probes", "Probes that shared a scan.", _COUNTS)
        self.scan_seconds = histogram("scan_seconds", "Time of a scan.", _SECONDS)
        self.commit_requests = histogram("commit_requests", "Writes that shared a commit.", _COUNTS)
        self.enrolled = counter("enrolled", "Templates enrolled through this server.")
        self.deleted = counter("deleted", "Templates deleted through this server.")
        self.templates = gauge("templates", "Templates in the gallery.")
        self.generation = gauge("generation", "The gallery's generation.")
        self.healthy = gauge("healthy", "1 if searches work, else 0.")
        gauge("requests_under_way", "Accepted, not answered.").set_function(lambda: load.requests)
        gauge("held_bytes", "Their bodies, templates and answers.").set_function(lambda: load.bytes)
