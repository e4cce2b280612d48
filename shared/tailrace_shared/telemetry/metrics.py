"""What both services' Prometheus metrics share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

# The buckets of histograms.
SECONDS = tuple(round(step * 10.0**power, 3) for power in range(-3, 4) for step in (1, 2, 3, 5, 7))
TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))


@dataclass(eq=False)
class CallbackMetric(Collector):
    name: str
    about: str
    read: Callable[[], float]
    labels: Callable[[], dict[str, str]]

    def collect(self) -> Iterator[Metric]:
        kind = CounterMetricFamily if self.name.endswith("_total") else GaugeMetricFamily
        labels = self.labels()
        family = kind(self.name, self.about, labels=list(labels))
        family.add_metric(list(labels.values()), self.read())
        yield family


class MergedRegistries(Collector):
    """Publishes the metrics of several engines, which one registry would refuse as duplicates."""

    def __init__(self) -> None:
        self._registries: dict[CollectorRegistry, dict[str, str]] = {}

    def add(self, **labels: str) -> CollectorRegistry:
        """Return a new registry, whose samples all get these labels."""
        registry = CollectorRegistry()
        self._registries[registry] = labels
        return registry

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for registry, labels in self._registries.items():
            for family in registry.collect():
                empty = Metric(family.name, family.documentation, family.type)
                merged.setdefault(family.name, empty).samples += [
                    sample._replace(labels=labels | sample.labels) for sample in family.samples
                ]
        yield from merged.values()


def watch(
    registry: CollectorRegistry, name: str, about: str, read: Callable[[], float], **labels: str
) -> None:
    """Publish what `read` returns at each scrape: a counter if named *_total, else a gauge."""
    registry.register(CallbackMetric(name, about, read, lambda: labels))
