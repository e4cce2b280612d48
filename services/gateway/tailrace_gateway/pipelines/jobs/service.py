"""Runs the jobs topic's records. A job is done once its result or dead letter is stored."""

import asyncio
import contextlib

from tailrace_gateway.apis.batch import LineIdentity, read_line
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.limits.checks import check_body_size
from tailrace_gateway.pipelines.jobs.dispatch import Dispatcher
from tailrace_gateway.pipelines.jobs.job import Job, Reply, too_large
from tailrace_gateway.pipelines.jobs.replies import ReplyTopics
from tailrace_gateway.pipelines.jobs.waiting import WaitingTopics
from tailrace_gateway.settings import PipelineSettings
from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.client.watch import TopicWatch
from tailrace_shared.bus.kafka.client.writer import Writer
from tailrace_shared.bus.kafka.names import LEGAL_TOPIC
from tailrace_shared.bus.kafka.queue.work_queue import WorkItem
from tailrace_shared.bus.kafka.queue.worker import TopicWorker
from tailrace_shared.bus.kafka.records import Output, OversizeError, RefusedError
from tailrace_shared.errors import RequestError, StartupError


def jobs_topic(connection: Connection, settings: PipelineSettings) -> str:
    topic = settings.jobs_topic or connection.names.jobs
    if not LEGAL_TOPIC.fullmatch(topic) or topic == connection.names.results:
        raise StartupError(f"--jobs-topic must be a legal topic name of its own, not {topic!r}")
    return topic


class Jobs:
    """Reads the jobs topic and the waiting topics, and runs each job in a task of its own."""

    def __init__(
        self,
        frontend: Frontend,
        connection: Connection,
        watch: TopicWatch,
        settings: PipelineSettings,
    ) -> None:
        self._frontend = frontend
        self._connection = connection
        self._watch = watch
        self._settings = settings
        self._topic = jobs_topic(connection, settings)
        prefix = settings.reply_topic_prefix or connection.names.results
        self._reply_topics = ReplyTopics(connection, watch.topics, prefix, self._topic)
        self._writer = Writer(connection, watch)
        self._waiting = WaitingTopics(watch, self._writer, self._topic, frontend.catalog.models)
        self._dispatcher = Dispatcher(frontend, self._waiting, settings.max_open_jobs)
        self._workers: list[TopicWorker] = []

    @property
    def backlog(self) -> int:
        return sum(worker.backlog for worker in self._workers)

    @property
    def problem(self) -> str | None:
        """What is wrong with a topic, if no job can finish until an operator fixes it."""
        names = self._connection.names
        topics = self._topic, names.results, names.dead_letters, *self._waiting.names
        return self._watch.problem(topics)

    async def run(self) -> None:
        """Run until cancelled. Open jobs then go to another gateway, which starts them again."""
        specs = self._watch.topics.for_jobs(self._topic)
        await self._connection.keep_trying(lambda: self._watch.keep(specs))
        async with contextlib.aclosing(self._writer), asyncio.TaskGroup() as tasks:
            group = self._connection.names.jobs_group(self._topic)
            max_open = self._settings.max_open_jobs * len(self._frontend.catalog.models)
            tasks.create_task(self._consume(self._topic, group=group, max_open=max_open))
            for topic in self._waiting.names:
                tasks.create_task(self._consume_waiting(topic))

    async def _consume(self, topic: str, *, group: str, max_open: int) -> None:
        worker = TopicWorker(
            self._connection,
            self._watch.topics,
            self._writer,
            self._work,
            topic=topic,
            group=group,
            max_open=max_open,
            exactly_once=self._settings.exactly_once,
        )
        self._workers.append(worker)
        await worker.run()

    async def _consume_waiting(self, topic: str) -> None:
        with self._watch.observing(topic):
            await self._watch.until(lambda: topic in self._watch.present)
            await self._connection.keep_trying(lambda: self._waiting.keep(topic))
        await self._consume(topic, group=topic, max_open=self._settings.max_open_jobs)

    async def _work(self, item: WorkItem) -> Output:
        record = item.record
        try:
            has_waited = record.topic != self._topic
            job = Job.read(record, item.generation, has_waited=has_waited)
            record = job  # A dead letter names the job's first place, and not a waiting topic.
            return await self._answer(item, job)
        except RequestError as error:
            return self._writer.dead_letter_for(record, error.message)
        except RefusedError as error:
            return self._writer.dead_letter_for(record, f"its result cannot be sent: {error}")

    async def _answer(self, item: WorkItem, job: Job) -> Output:
        """Raise RequestError or RefusedError if not even an error result can be written."""
        check_body_size(len(job.value or b""), self._frontend.limits)
        custom_id, line = read_line(job.value)
        identity = LineIdentity(digest=job.digest, custom_id=custom_id)
        reply_topic = await self._reply_topics.resolve(job.headers)
        reply = Reply(self._writer, reply_topic, job, identity)
        try:
            return await self._dispatcher.run(item, job, identity, line, reply)
        except RequestError as error:
            return reply.failure(error, line)
        except OversizeError as error:
            return reply.failure(too_large(error), line)
