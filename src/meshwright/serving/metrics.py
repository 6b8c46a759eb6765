"""The engine's state, for Prometheus."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from meshwright.serving.engine import Engine

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine, self._registry = engine, CollectorRegistry()
        self._registry.register(self)
        name, meaning = "meshwright_time_to_first_token_seconds", "From a sequence's entry into the queue."
        engine.on_first_token = Histogram(name, meaning, buckets=_BUCKETS, registry=self._registry).observe

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        scheduler, counts = self._engine.scheduler, self._engine.counts
        pool = scheduler.pool
        for name, meaning, value in (
            ("requests_running", "Sequences that are being computed.", len(scheduler.running)),
            ("requests_waiting", "Sequences in the queue.", scheduler.waiting),
            ("kv_pages", "Pages of the KV cache.", pool.count),
            ("kv_pages_used", "Pages that a running sequence holds.", pool.count - pool.free),
            (
                "kv_pages_free",
                "Pages that can be given out, including those with a cached prefix.",
                pool.free,
            ),
        ):
            yield GaugeMetricFamily(f"meshwright_{name}", meaning, value)
        for name, meaning, value in (
            ("prompt_tokens", "Tokens of prompts.", counts.prompt_tokens),
            ("cached_tokens", "Tokens of prompts that were found in the cache.", counts.cached_tokens),
            ("generated_tokens", "Tokens that were generated.", counts.generated_tokens),
            ("preemptions", "Times that a sequence gave up its pages.", scheduler.preemptions),
        ):
            yield CounterMetricFamily(f"meshwright_{name}", meaning, value)
        ended = CounterMetricFamily("meshwright_requests", "Sequences that have ended.", labels=["reason"])
        for reason, count in counts.ended.items():
            ended.add_metric([reason], count)
        yield ended
