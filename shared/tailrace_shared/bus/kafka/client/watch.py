"""Notices when a service's topics are deleted, recreated or grown, and restores deleted ones.

A service *keeps* its own topics, which it creates again if they are deleted. It only *observes*
those that are another service's to create.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import structlog

from tailrace_shared.bus.kafka.client import compat
from tailrace_shared.bus.kafka.client.connection import Connection, TopicError
from tailrace_shared.bus.kafka.client.timeout import loop_timeout
from tailrace_shared.bus.kafka.client.topics import CONTROL_PARTITIONS, Topics, TopicSpec
from tailrace_shared.bus.kafka.records import TopicInfo

log = structlog.get_logger()

POLL_SECONDS = 0.5
TOPICS_PER_POLL = 64  # with more topics the polls are further apart, as answers are slow to parse
POLL_TIMEOUT_SECONDS = 3
# How long a topic must be missing to count as deleted. An operator may be about to recreate it,
# and one broker may lag behind the others.
DELETION_GRACE_SECONDS = 2
REFUSAL_EXPIRY_SECONDS = 5  # a writer that is still refused reports it again within this time


class Refusal(NamedTuple):
    reason: str
    expires_at: float


class TopicWatch:
    def __init__(self, connection: Connection, topics: Topics) -> None:
        self.topics = topics
        self.present: dict[str, TopicInfo] = {}  # the watched topics that the last poll found
        self.deletions = Counter[str]()  # how often each topic is known to have been deleted
        self._connection = connection
        self._kept: dict[str, TopicSpec] = {}
        self._observers = Counter[str]()
        self._topic_ids: dict[str, bytes] = {}  # of the topics that are not known to be deleted
        self._missing_since: dict[str, float] = {}
        self._problems: dict[str, str] = {}
        self._refusals: dict[str, Refusal] = {}
        self._updated = asyncio.Event()

    async def keep(self, specs: Collection[TopicSpec]) -> None:
        """Create these topics if they are missing, both now and whenever they are deleted."""
        found = await self.topics.ensure(specs)
        self._kept.update((spec.name, spec) for spec in specs)
        self._update([spec.name for spec in specs], found)

    def keeps(self, name: str) -> bool:
        return name in self._kept

    def is_missing(self, name: str) -> bool:
        """Whether this is a kept topic that does not exist at the moment."""
        return name in self._kept and name not in self.present

    @contextlib.contextmanager
    def observing(self, name: str) -> Iterator[None]:
        """Watch a topic for the length of the block, without ever creating it."""
        self._observers[name] += 1
        try:
            yield
        finally:
            self._observers[name] -= 1
            if not self._observers[name]:
                del self._observers[name]
            if name not in self._observers and name not in self._kept:
                for table in self.present, self.deletions, self._topic_ids, self._missing_since:
                    table.pop(name, None)

    def problem(self, names: Iterable[str]) -> str | None:
        """Why one of these topics cannot be used until an operator fixes it, or None."""
        for name in names:
            if name in self._problems:
                return self._problems[name]
            refusal = self._refusals.get(name)
            if refusal and time.monotonic() < refusal.expires_at:
                return refusal.reason
        return None

    def note_refusal(self, name: str, reason: str) -> None:
        """Make `problem` report, for the next few seconds, that the topic refuses records."""
        if not self.problem([name]):
            log.error("a topic refuses records", topic=name, cause=reason)
        self._refusals[name] = Refusal(reason, time.monotonic() + REFUSAL_EXPIRY_SECONDS)

    async def until(self, condition: Callable[[], bool]) -> None:
        """Wait until `condition` is true. It is tested again after each poll."""
        while not condition():
            await self._updated.wait()

    async def run(self) -> None:
        await self._connection.keep_trying(self._poll_forever)

    def _watched(self) -> set[str]:
        return self._kept.keys() | self._observers.keys()

    async def _poll_forever(self) -> None:
        async with self._connection.admin() as admin:
            while True:
                names = self._watched()
                async with loop_timeout(POLL_TIMEOUT_SECONDS):
                    found = await compat.describe_topics(admin, names)
                self._update(names & self._watched(), found)  # an observer may have left meanwhile
                await self._recreate_deleted_topics()
                await self._grow_control_topic()
                await asyncio.sleep(POLL_SECONDS * max(1, len(names) / TOPICS_PER_POLL))

    def _update(self, names: Iterable[str], found: Mapping[str, TopicInfo]) -> None:
        for name in names:
            if name in found:
                self._note_present(name, found[name])
            else:
                self._note_missing(name)
        self._updated.set()
        self._updated.clear()

    def _note_present(self, name: str, info: TopicInfo) -> None:
        was_missing = self._missing_since.pop(name, None) is not None
        if name in self._topic_ids:
            # Where the broker has no topic ids, a topic that was missing counts as a new one.
            is_new = self._topic_ids[name] != info.id or (was_missing and not info.id)
            if is_new:
                self._note_deletion(name)
        self._topic_ids[name] = info.id
        self.present[name] = info
        self._problems.pop(name, None)

    def _note_missing(self, name: str) -> None:
        self.present.pop(name, None)
        since = self._missing_since.setdefault(name, time.monotonic())
        if time.monotonic() - since >= DELETION_GRACE_SECONDS and name in self._topic_ids:
            self._note_deletion(name)

    def _note_deletion(self, name: str) -> None:
        del self._topic_ids[name]
        self.deletions[name] += 1
        if name in self._kept:
            self._connection.report_loss(name, "the topic was deleted")

    async def _recreate_deleted_topics(self) -> None:
        deleted = [spec for name, spec in self._kept.items() if name not in self._topic_ids]
        if not deleted:
            return
        names = [spec.name for spec in deleted]
        try:
            self._update(names, await self.topics.ensure(deleted))
        except TopicError as error:
            if any(name not in self._problems for name in names):
                log.error("topics are missing", topics=names, cause=str(error))
            self._problems.update(dict.fromkeys(names, str(error)))
        else:
            log.info("created deleted topics again", topics=names)

    async def _grow_control_topic(self) -> None:
        name = self._connection.names.control
        if name in self.present and self.present[name].partitions < CONTROL_PARTITIONS:
            try:
                await self.topics.grow_control()
            except TopicError as error:
                self._problems[name] = str(error)
