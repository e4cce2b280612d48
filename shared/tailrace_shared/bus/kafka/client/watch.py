"""Notices when a service's topics are deleted, made again or grown, and restores deleted ones."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import structlog

from tailrace_shared.bus.kafka.client.connection import Connection, TopicError
from tailrace_shared.bus.kafka.client.metadata import TopicInfo
from tailrace_shared.bus.kafka.client.timeout import loop_timeout
from tailrace_shared.bus.kafka.client.topics import CONTROL_PARTITIONS, Topics, TopicSpec, describe

log = structlog.get_logger()

LOOK_SECONDS = 0.5
TOPICS_IN_A_LOOK = 64  # more than these are looked at less often, since answers are slow to parse
ANSWER_SECONDS = 3
# Time for an operator to make the topic again, and for a broker to catch up with the others.
GRACE_SECONDS = 2
REFUSAL_SECONDS = 5  # a writer that is still refused says so again sooner


class TopicWatch:
    def __init__(self, connection: Connection, topics: Topics) -> None:
        self.topics = topics
        self.present: dict[str, TopicInfo] = {}
        self.deletions = Counter[str]()  # goes up when a topic is known to have lost all it held
        self._connection = connection
        self._kept: dict[str, TopicSpec] = {}
        self._observed = Counter[str]()
        self._ids: dict[str, bytes] = {}  # of the topics that are not known to be deleted
        self._missing_since: dict[str, float] = {}
        self._problems: dict[str, str] = {}
        self._refusals: dict[str, tuple[str, float]] = {}
        self._looked = asyncio.Event()

    async def keep(self, specs: Collection[TopicSpec]) -> None:
        """Create these topics if they are missing, now and from now on."""
        found = await self.topics.ensure(specs)
        self._kept.update((spec.name, spec) for spec in specs)
        self._note([spec.name for spec in specs], found)

    def keeps(self, name: str) -> bool:
        return name in self._kept

    def is_missing(self, name: str) -> bool:
        """Whether it is one of the service's own topics, and is gone for now."""
        return name in self._kept and name not in self.present

    @contextlib.contextmanager
    def observing(self, name: str) -> Iterator[None]:
        """Watch a topic that is someone else's to create."""
        self._observed[name] += 1
        try:
            yield
        finally:
            self._observed -= Counter([name])
            if name not in self._observed and name not in self._kept:
                for table in self.present, self.deletions, self._ids, self._missing_since:
                    table.pop(name, None)

    def problem(self, names: Iterable[str]) -> str | None:
        """Why one of these topics cannot be used until an operator mends it."""
        for name in names:
            if name in self._problems:
                return self._problems[name]
            reason, until = self._refusals.get(name, ("", 0))
            if time.monotonic() < until:
                return reason
        return None

    def note_refusal(self, name: str, reason: str) -> None:
        if not self.problem([name]):
            log.error("a topic refuses records", topic=name, cause=reason)
        self._refusals[name] = reason, time.monotonic() + REFUSAL_SECONDS

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._looked.wait()

    async def run(self) -> None:
        await self._connection.keep_trying(self._watch)

    async def _watch(self) -> None:
        async with self._connection.admin() as admin:
            while True:
                names = self._kept.keys() | self._observed.keys()
                async with loop_timeout(ANSWER_SECONDS):
                    found = await describe(admin, names)
                self._note(names & (self._kept.keys() | self._observed.keys()), found)
                await self._restore()
                await self._mend_control()
                await asyncio.sleep(LOOK_SECONDS * max(1, len(names) / TOPICS_IN_A_LOOK))

    def _note(self, names: Iterable[str], found: Mapping[str, TopicInfo]) -> None:
        for name in names:
            if name in found:
                self._note_present(name, found[name])
            else:
                self.present.pop(name, None)
                since = self._missing_since.setdefault(name, time.monotonic())
                if time.monotonic() - since >= GRACE_SECONDS and name in self._ids:
                    self._note_deletion(name)
        self._looked.set()
        self._looked.clear()

    def _note_present(self, name: str, info: TopicInfo) -> None:
        was_missing = self._missing_since.pop(name, None) is not None
        if name in self._ids and (self._ids[name] != info.id or (was_missing and not info.id)):
            self._note_deletion(name)
        self._ids[name] = info.id
        self.present[name] = info
        self._problems.pop(name, None)

    def _note_deletion(self, name: str) -> None:
        del self._ids[name]
        self.deletions[name] += 1
        if name in self._kept:
            self._connection.report_loss(name, "the topic was deleted")

    async def _restore(self) -> None:
        deleted = [spec for name, spec in self._kept.items() if name not in self._ids]
        if not deleted:
            return
        names = [spec.name for spec in deleted]
        try:
            self._note(names, await self.topics.ensure(deleted))
        except TopicError as error:
            if not self._problems.keys() >= set(names):
                log.error("topics are missing", topics=names, cause=str(error))
            self._problems.update(dict.fromkeys(names, str(error)))
        else:
            log.info("created deleted topics again", topics=names)

    async def _mend_control(self) -> None:
        name = self._connection.names.control
        if name in self.present and self.present[name].partitions < CONTROL_PARTITIONS:
            try:
                await self.topics.grow_control()
            except TopicError as error:
                self._problems[name] = str(error)
