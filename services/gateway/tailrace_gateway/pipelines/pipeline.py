"""Runs one pipeline file: reads its input topic, and stores an output for each record."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Hashable
from datetime import UTC, datetime
from typing import Literal

import structlog

from tailrace_gateway.pipelines.definition.files import PipelineFile
from tailrace_gateway.pipelines.transform import Transform
from tailrace_gateway.settings import PipelineSettings
from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.client.watch import TopicWatch
from tailrace_shared.bus.kafka.client.writer import Writer
from tailrace_shared.bus.kafka.queue.start import LaterStart, commit_start
from tailrace_shared.bus.kafka.queue.work_queue import WorkItem
from tailrace_shared.bus.kafka.queue.worker import TopicWorker
from tailrace_shared.bus.kafka.records import (
    VERSION_HEADER,
    Headers,
    Output,
    Record,
    RefusedError,
    is_tombstone,
    source_of,
)
from tailrace_shared.errors import RequestError, internal_error

log = structlog.get_logger()

Outcome = Literal["answered", "tombstone", "filtered", "failed"]
SOURCE_HEADER = "tailrace-source"
# These describe the input's value, or an earlier pipeline's, and would be false of the output.
DROPPED_HEADERS = "__value_schema_id", SOURCE_HEADER, VERSION_HEADER[0]
WAITS_LOGGED_EVERY_SECONDS = 5


class Pipeline:
    def __init__(
        self,
        file: PipelineFile,
        transform: Transform,
        connection: Connection,
        watch: TopicWatch,
        settings: PipelineSettings,
    ) -> None:
        self.name = file.name
        self.outcomes = Counter[Outcome]()
        self._file = file
        self._spec = file.spec
        self._transform = transform
        self._connection = connection
        self._watch = watch
        self._writer = Writer(connection, watch)
        self._group = connection.names.pipeline_group(file.name)
        self.worker = TopicWorker(
            connection,
            watch.topics,
            self._writer,
            self._work,
            topic=self._spec.input.topic,
            group=self._group,
            max_open=settings.max_open_jobs,
            exactly_once=settings.exactly_once,
            lane_of=self._lane_of,
        )

    @property
    def problem(self) -> str | None:
        """What is wrong with a topic, if no record can finish until an operator fixes it."""
        return self._watch.problem(self._file.written_topics.values())

    @property
    def waits_for(self) -> str | None:
        """What keeps the pipeline from answering records, or None if nothing does."""
        topic = self._spec.input.topic
        if topic not in self._watch.present:
            return f"its input topic {topic}, which does not exist or may not be read"
        cause = self._transform.waits_for or self.problem
        written = self._file.written_topics.values()
        missing = [name for name in written if name not in self._watch.present]
        if missing and not cause:
            return f"the topic {missing[0]}, which it has not been able to create"
        return cause

    async def run(self) -> None:
        """Run until cancelled. Raise StartupError if the model or the registry refuses the file."""
        with self._watch.observing(self._spec.input.topic):
            async with contextlib.aclosing(self._writer), asyncio.TaskGroup() as tasks:
                tasks.create_task(self._log_waits())
                await self._commit_start()
                await self._transform.prepare()
                specs = self._watch.topics.for_outputs(self._file.written_topics.values())
                await self._connection.keep_trying(lambda: self._watch.keep(specs))
                await self.worker.run()

    async def _commit_start(self) -> None:
        """This comes first, so that `latest` means start-up and not the first engine's arrival."""
        topic = self._spec.input.topic
        if self._spec.input.start == "earliest":
            return
        start: LaterStart = self._spec.input.start
        began = datetime.now(UTC)
        found = await self._connection.keep_trying(lambda: self._watch.topics.describe([topic]))
        if not found:
            await self._watch.until(lambda: topic in self._watch.present)
            found = {topic: self._watch.present[topic]}
            start = began if start == "latest" else start
        await self._connection.keep_trying(
            lambda: commit_start(
                self._connection,
                topic=topic,
                num_partitions=found[topic].partitions,
                group=self._group,
                start=start,
            )
        )

    async def _log_waits(self) -> None:
        logged = None
        while True:
            await asyncio.sleep(WAITS_LOGGED_EVERY_SECONDS)
            cause = self.waits_for
            if cause and cause != logged:
                log.warning("a pipeline waits", pipeline=self.name, waits_for=cause)
            logged = cause

    def _lane_of(self, record: Record) -> Hashable:
        """One key's outputs always keep their order, or an old answer could outlive a tombstone."""
        if self._spec.output.ordered:
            return record.partition
        return None if record.key is None else (record.partition, record.key)

    async def _work(self, item: WorkItem) -> Output | None:
        record = item.record
        try:
            return await self._output_for(record)
        except RequestError as error:
            return self._failure(record, error)
        except Exception:  # Otherwise one record would stop each gateway that it came to.
            log.exception("a record failed", pipeline=self.name, source=source_of(record))
            return self._failure(record, internal_error())

    async def _output_for(self, record: Record) -> Output | None:
        if is_tombstone(record):
            return self._output(record, None, "tombstone")
        variables = await self._transform.read(record)
        if variables is None:
            self.outcomes["filtered"] += 1
            return None
        body = self._transform.request(variables)
        value = await self._transform.answer(record, variables, body)
        return self._output(record, self._transform.encode(value), "answered")

    def _output(self, record: Record, value: bytes | None, outcome: Outcome) -> Output:
        topic = self._spec.output.topic
        info = self._watch.present.get(topic)
        partition = None
        if record.key is None:  # One input partition's outputs stay together, and so in order.
            partition = record.partition % info.partitions if info else 0

        def fail(error: RefusedError) -> Output | None:
            return self._failure(record, RequestError(f"its output cannot be stored: {error}"))

        return Output(
            topic=topic,
            partition=partition,
            key=record.key,
            value=value,
            headers=output_headers(record),
            instead=fail,
            on_stored=lambda: self.outcomes.update([outcome]),
        )

    def _failure(self, record: Record, error: RequestError) -> Output | None:
        self.outcomes["failed"] += 1
        topic = self._file.failures_topic
        if not topic:
            source = source_of(record)
            log.warning("skipped a record", pipeline=self.name, source=source, reason=error.cause)
            return None
        return self._writer.dead_letter_for(
            record,
            error.message,
            topic=topic,
            cause=error.cause,
            more_headers=[("pipeline", self.name.encode())],
        )


def output_headers(record: Record) -> Headers:
    kept = [(name, value) for name, value in record.headers if name not in DROPPED_HEADERS]
    return [*kept, VERSION_HEADER, (SOURCE_HEADER, source_of(record).encode())]
