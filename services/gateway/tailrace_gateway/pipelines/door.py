"""Runs the jobs topic's records. A job is done once its result or dead letter is stored."""

import asyncio
import contextlib
import hashlib
from http import HTTPStatus

from tailrace_gateway.frontend.call import Caller
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.limits import check_size
from tailrace_gateway.openai_api.batch import Ticket, read_line, run_line
from tailrace_gateway.openai_api.encoding import Json
from tailrace_gateway.pipelines.replies import ReplyTopics
from tailrace_gateway.settings import PipelineSettings
from tailrace_shared.bus.kafka.connection import Connection
from tailrace_shared.bus.kafka.member import consume
from tailrace_shared.bus.kafka.names import LEGAL_TOPIC
from tailrace_shared.bus.kafka.records import VERSION_HEADER, RefusedError
from tailrace_shared.bus.kafka.topics import Topics
from tailrace_shared.bus.kafka.work_queue import Item, WorkQueue
from tailrace_shared.bus.kafka.writer import Writer
from tailrace_shared.errors import RequestError, StartupError, UnavailableError

RETRY_SECONDS = 0.5
FLUSH_SECONDS = 1


def jobs_topic(connection: Connection, settings: PipelineSettings) -> str:
    topic = settings.jobs_topic or connection.names.jobs
    if not LEGAL_TOPIC.fullmatch(topic) or topic == connection.names.results:
        raise StartupError(f"--jobs-topic must be a legal topic name of its own, not {topic!r}")
    return topic


class Reply:
    """One run of a job, as the records that it writes."""

    def __init__(self, writer: Writer, topic: str, item: Item, ticket: Ticket) -> None:
        self._writer, self._topic, self.item, self._ticket = writer, topic, item, ticket
        self.count = 0

    async def chunk(self, chunk: Json) -> None:
        await self.send(self._ticket.result(chunk), final=False)

    async def send(self, value: bytes, *, final: bool = True) -> None:
        headers = [
            *self.item.record.headers,
            VERSION_HEADER,
            ("attempt", b"%d" % self.item.generation),
            ("seq", b"%d" % self.count),
            ("final", b"true" if final else b"false"),
        ]
        key = str(self._ticket.custom_id).encode()
        await self._writer.append(self._topic, None, value, key, headers)
        self.count += 1


class Pipelines:
    def __init__(
        self, frontend: Frontend, connection: Connection, topics: Topics, settings: PipelineSettings
    ) -> None:
        self._frontend, self._connection, self._topics = frontend, connection, topics
        self._topic = jobs_topic(connection, settings)
        prefix = settings.reply_topic_prefix or connection.names.results
        self._reply_topics = ReplyTopics(connection, topics, prefix, self._topic)
        self._writer = Writer(connection, topics)
        self.queue = WorkQueue(self, settings.max_open_jobs)
        self._running: dict[Item, asyncio.Task[None]] = {}

    async def run(self) -> None:
        """Until cancelled. Open jobs then go to another gateway, which starts them again."""
        specs = self._topics.for_pipelines(self._topic)
        await self._connection.keep_trying(lambda: self._topics.ensure(specs))
        group = self._connection.names.jobs_group(self._topic)
        async with contextlib.aclosing(self._writer), asyncio.TaskGroup() as self._tasks:
            self._tasks.create_task(consume(self._connection, self._topic, group, self.queue))
            try:
                await asyncio.Future()
            finally:
                self.queue.stop_taking()
                for task in self._running.values():
                    task.cancel()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.queue.flush(), FLUSH_SECONDS)

    def begin(self, item: Item) -> None:
        self._running[item] = self._tasks.create_task(self._work(item))

    def confirm(self, item: Item) -> None:
        """A job that is redelivered starts again, so nothing waits for this."""

    def abandon(self, item: Item) -> None:
        self._running.pop(item).cancel()

    async def _work(self, item: Item) -> None:
        record = item.record
        try:
            check_size(len(record.value or b""), self._frontend.limits)
            custom_id, line = read_line(record.value)
            topic = await self._reply_topics.resolve(record.headers)
            place = f"{record.topic}:{record.partition}:{record.offset}"
            ticket = Ticket(custom_id, hashlib.sha256(place.encode()).digest())
            await self._answer(ticket, line, Reply(self._writer, topic, item, ticket))
        except RequestError as error:
            await self._writer.dead_letter(record, error.message)
        except RefusedError as error:
            await self._writer.dead_letter(record, f"its result cannot be sent: {error}")
        self._running.pop(item, None)
        item.close()

    async def _answer(self, ticket: Ticket, line: Json, reply: Reply) -> None:
        try:
            await reply.send(ticket.result(await self._run_when_possible(ticket, line, reply)))
        except RequestError as error:
            await reply.send(ticket.failure(error))
        except RefusedError as error:
            too_large = HTTPStatus.REQUEST_ENTITY_TOO_LARGE
            refusal = RequestError(f"the result cannot be sent: {error}", status=too_large)
            await reply.send(ticket.failure(refusal))

    async def _run_when_possible(self, ticket: Ticket, line: Json, reply: Reply) -> Json:
        """A job waits for an engine or a broker as long as it takes."""
        headers = {k: v.decode("latin-1") for k, v in reply.item.record.headers if v}
        trace = headers.get("traceparent"), headers.get("tracestate")
        caller = Caller("kafka", f"topic-{self._topic}", *trace, is_job=True)
        catalog = self._frontend.catalog
        while True:
            try:
                if any(map(catalog.is_ready, catalog.models)):
                    return await run_line(self._frontend, ticket, line, caller, reply.chunk)
            except UnavailableError:
                if reply.count:  # starting over would repeat chunks within one attempt
                    raise
            await asyncio.sleep(RETRY_SECONDS)
