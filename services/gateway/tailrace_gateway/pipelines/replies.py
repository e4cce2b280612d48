"""Decides where a job's result may go."""

import asyncio
import math
import time

from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.client.topics import Topics
from tailrace_shared.bus.kafka.names import LEGAL_TOPIC
from tailrace_shared.bus.kafka.records import Headers
from tailrace_shared.errors import RequestError

HEADER = "reply-topic"
OWN_KINDS = {"batch", "control", "dead-letters", "jobs", "replies", "requests", "waiting"}
FRESH_SECONDS = 5
GRACE_SECONDS = 30  # for a topic that was in use, and may be in the middle of being made again
RETRY_SECONDS = 1


class ReplyTopics:
    """Looks before anything is sent, since a send to a missing topic stalls the producer."""

    def __init__(
        self, connection: Connection, topics: Topics, prefix: str, jobs_topic: str
    ) -> None:
        self._connection, self._topics = connection, topics
        self._prefix, self._jobs_topic = prefix, jobs_topic
        self._existing: set[str] = set()
        self._used_at: dict[str, float] = {}
        self._looked_at = -math.inf
        self._looking = asyncio.Lock()

    async def resolve(self, headers: Headers) -> str:
        names = self._connection.names
        if (named := dict(headers).get(HEADER)) is None:
            return names.results
        topic = named.decode(errors="replace")
        if not LEGAL_TOPIC.fullmatch(topic):
            raise RequestError(f"{HEADER} {topic[:300]!r} is not a legal topic name")
        if not topic.startswith(self._prefix):
            raise RequestError(f"{HEADER} {topic} is forbidden: it must begin with {self._prefix}")
        if names.kind(topic) in OWN_KINDS or topic == self._jobs_topic or topic.startswith("__"):
            raise RequestError(f"{HEADER} {topic} is forbidden: Tailrace or Kafka uses it")
        while not await self._exists(topic):
            if time.monotonic() > self._used_at.get(topic, -math.inf) + GRACE_SECONDS:
                raise RequestError(f"{HEADER} {topic} does not exist")
            await asyncio.sleep(RETRY_SECONDS)
        self._used_at[topic] = time.monotonic()
        return topic

    async def _exists(self, topic: str) -> bool:
        asked_at = time.monotonic()
        if topic not in self._existing or asked_at > self._looked_at + FRESH_SECONDS:
            async with self._looking:
                if self._looked_at < asked_at:  # one look answers all who waited for it
                    began = time.monotonic()
                    self._existing = set(await self._connection.keep_trying(self._topics.describe))
                    self._looked_at = began
        return topic in self._existing
