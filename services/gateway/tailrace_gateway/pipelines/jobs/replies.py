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
# The kinds of topics, beside the internal ones, to which no job may send a result.
RESERVED_KINDS = {"dead-letters", "jobs"}
CACHE_SECONDS = 5  # for which a topic is trusted to exist still
# A missing topic that was used this recently is waited for, since it may be being recreated.
GRACE_SECONDS = 30
RETRY_SECONDS = 1


class ReplyTopics:
    """Checks that a topic exists first, since a send to a missing one stalls the producer."""

    def __init__(
        self, connection: Connection, topics: Topics, prefix: str, jobs_topic: str
    ) -> None:
        self._connection = connection
        self._topics = topics
        self._prefix = prefix
        self._jobs_topic = jobs_topic
        self._existing: set[str] = set()
        self._used_at: dict[str, float] = {}
        self._listed_at = -math.inf
        self._listing_lock = asyncio.Lock()

    async def resolve(self, headers: Headers) -> str:
        """The topic that the job's header names, or else the default. Or raise RequestError."""
        names = self._connection.names
        named = dict(headers).get(HEADER)
        if named is None:
            return names.results
        topic = named.decode(errors="replace")
        if not LEGAL_TOPIC.fullmatch(topic):
            raise RequestError(f"{HEADER} {topic[:300]!r} is not a legal topic name")
        if not topic.startswith(self._prefix):
            raise RequestError(f"{HEADER} {topic} is forbidden: it must begin with {self._prefix}")
        is_tailraces = names.kind(topic) in RESERVED_KINDS or topic == self._jobs_topic
        if is_tailraces or names.is_internal(topic):
            raise RequestError(f"{HEADER} {topic} is forbidden: Tailrace or Kafka uses it")
        while not await self._exists(topic):
            if time.monotonic() > self._used_at.get(topic, -math.inf) + GRACE_SECONDS:
                raise RequestError(f"{HEADER} {topic} does not exist")
            await asyncio.sleep(RETRY_SECONDS)
        self._used_at[topic] = time.monotonic()
        return topic

    async def _exists(self, topic: str) -> bool:
        asked_at = time.monotonic()
        if topic not in self._existing or asked_at > self._listed_at + CACHE_SECONDS:
            async with self._listing_lock:
                if self._listed_at < asked_at:  # One listing serves all who waited for it.
                    began = time.monotonic()
                    self._existing = set(await self._connection.keep_trying(self._topics.describe))
                    self._listed_at = began
        return topic in self._existing
