"""Runs all that a gateway reads from Kafka: the jobs topic, and each pipeline file."""

import asyncio
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.pipelines.definition.files import load_files
from tailrace_gateway.pipelines.jobs.service import Jobs
from tailrace_gateway.pipelines.pipeline import Outcome, Pipeline
from tailrace_gateway.pipelines.transform import Transform, open_registry
from tailrace_gateway.settings import PipelineSettings
from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.client.watch import TopicWatch
from tailrace_shared.bus.kafka.names import TopicNames
from tailrace_shared.bus.kafka.settings import KafkaSettings
from tailrace_shared.errors import StartupError
from tailrace_shared.telemetry import metrics


class Pipelines(Collector):
    """The constructor reads the files, so that a wrong one is reported before any model loads."""

    def __init__(self, settings: PipelineSettings, kafka: KafkaSettings) -> None:
        if not kafka.kafka and (settings.pipeline or settings.exactly_once):
            raise StartupError("--pipeline and --exactly-once need --kafka")
        self._settings = settings
        self._files = load_files(settings, TopicNames(kafka.topic_prefix))
        self._schema_registry = open_registry(self._files, settings.registry)
        self._pipelines: list[Pipeline] = []
        self._readers: list[Jobs | Pipeline] = []

    @property
    def problem(self) -> str | None:
        """What is wrong with a topic, if work cannot finish until an operator fixes it."""
        return next((each.problem for each in self._readers if each.problem), None)

    def connect(
        self,
        frontend: Frontend,
        connection: Connection,
        watch: TopicWatch,
        registry: CollectorRegistry,
    ) -> None:
        for file in self._files:
            transform = Transform(file, frontend, self._schema_registry)
            self._pipelines.append(Pipeline(file, transform, connection, watch, self._settings))
        self._readers += self._pipelines
        if self._pipelines:
            registry.register(self)
        if self._settings.pipelines:
            jobs = Jobs(frontend, connection, watch, self._settings)
            self._readers.append(jobs)
            about = "Jobs that wait in Kafka for this gateway."
            metrics.watch(registry, "tailrace:jobs_waiting", about, lambda: jobs.backlog)

    async def run(self) -> None:
        """Run until cancelled. Open work then goes to another gateway, which starts it again."""
        async with asyncio.TaskGroup() as tasks:
            for each in self._readers:
                tasks.create_task(each.run())

    def collect(self) -> Iterator[Metric]:
        lag = GaugeMetricFamily(
            "tailrace:pipeline_lag",
            "Records of this gateway's partitions of a pipeline's input that are not finished.",
            labels=["pipeline"],
        )
        waiting = GaugeMetricFamily(
            "tailrace:pipeline_waiting",
            "1 while a pipeline waits for an engine, the Schema Registry or a topic.",
            labels=["pipeline"],
        )
        records = CounterMetricFamily(
            "tailrace:pipeline_records",
            "Records that a pipeline has finished, by their outcome.",
            labels=["pipeline", "outcome"],
        )
        for each in self._pipelines:
            lag.add_metric([each.name], each.worker.backlog + each.worker.num_open)
            waiting.add_metric([each.name], each.waits_for is not None)
            for outcome in get_args(Outcome):
                records.add_metric([each.name, outcome], each.outcomes[outcome])
        yield from (lag, waiting, records)
