"""The Prometheus metrics of a server."""

import os

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
    multiprocess,
)

_LATENCY_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class ServerMetrics:
    """The counters and the latency histogram of one worker."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.requests = Counter(
            "recbole_kgil_requests",
            "Completed requests",
            ["path", "status"],
            registry=self._registry,
        )
        self.seconds = Histogram(
            "recbole_kgil_request_seconds",
            "Latency from the request headers to the end of the response",
            ["path"],
            buckets=_LATENCY_BUCKETS,
            registry=self._registry,
        )
        self.warnings = Counter(
            "recbole_kgil_warned_requests",
            "Requests with a warning, such as for an unknown id",
            registry=self._registry,
        )
        self.switches = Counter(
            "recbole_kgil_switches",
            "Switches to another run, counted by each worker",
            ["outcome"],
            registry=self._registry,
        )

    def render_text(self) -> bytes:
        """Return the metrics in the text exposition format, summed over all workers."""
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self._registry)
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)
        return generate_latest(registry)
