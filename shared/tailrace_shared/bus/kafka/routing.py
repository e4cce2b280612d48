"""Chooses an engine for a request: by its prefix first, by load when that engine is busy."""

import itertools
import random
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

from tailrace_shared.fleet import context_needed, fingerprint_for, shortfall
from tailrace_shared.v1.events_pb2 import EngineStatus, Request

STALE_BEATS = 10
SILENT_BEATS = 3  # an engine that has missed so many may be frozen or dead
SHORTEST_PREFIX = 16
REMEMBERED_PREFIXES = 100_000
# An engine is busy once it has this many times the requests of the idlest one, and a few more.
BUSY_RATIO, BUSY_MARGIN = 1.25, 4


@dataclass(slots=True)
class Engine:
    status: EngineStatus
    seen: int
    recent: set[bytes] = field(default_factory=set)  # sent since its report, and still open

    @property
    def load(self) -> int:
        return self.status.load.running + self.status.load.waiting + len(self.recent)


class Router:
    def __init__(self) -> None:
        # The service's own signs of life, read back. By this clock, its stalls age no engine.
        self.beats = 0
        self._engines: dict[str, Engine] = {}
        self._engine_of: OrderedDict[bytes, str] = OrderedDict()
        self._turns = itertools.count(random.randrange(1000))

    def update(self, status: EngineStatus) -> None:
        self._engines[status.engine_id] = Engine(status, self.beats)
        self._engines = {each.status.engine_id: each for each in self.live()}

    def live(self, model_key: str | None = None) -> list[Engine]:
        oldest = self.beats - STALE_BEATS
        return [
            engine
            for engine in self._engines.values()
            if engine.seen > oldest
            and not engine.status.leaving
            and model_key in (None, engine.status.card.key)
        ]

    def release(self, requests: Sequence[Request]) -> None:
        for engine in self._engines.values():
            engine.recent.difference_update(request.id for request in requests)

    def lack(self, model_key: str, request: Request) -> str | None:
        """What the model's engines lack to serve the request, or None if one of them can."""
        cards = [engine.status.card for engine in self.live(model_key)]
        # The one with the adapter comes closest, so what it lacks says the most.
        cards.sort(key=lambda card: request.adapter not in card.adapters)
        lacks = [shortfall(request, card, request.fingerprint) for card in cards]
        return lacks[0] if lacks and all(lacks) else None

    def pin(self, model_key: str, requests: Sequence[Request]) -> None:
        """Tie the requests of one call to the same weights. A lone one is tied by its output."""
        if len(requests) == 1 or requests[0].fingerprint:
            return
        card = self.live(model_key)[0].status.card
        largest = max(requests, key=lambda request: context_needed(request, card))
        if engines := self._fittest(self._able(model_key, largest)):
            card = self._choose(engines, largest).status.card
            for request in requests:
                request.fingerprint = fingerprint_for(largest, card)

    def partition(self, model_key: str, samples: Sequence[Request]) -> int | None:
        """Where requests with one prompt should go. None if no engine that can serve them reads."""
        request = max(samples, key=lambda each: each.version)
        able = [each for each in self._able(model_key, request) if owned(each, request)]
        if not able:
            return None
        engine = self._choose(self._fittest(able), request)
        engine.recent.update(each.id for each in samples)
        own = owned(engine, request)
        return own[next(self._turns) % len(own)]

    def _able(self, model_key: str, request: Request) -> list[Engine]:
        return [
            engine
            for engine in self.live(model_key)
            if not shortfall(request, engine.status.card, request.fingerprint)
        ]

    def _fittest(self, engines: list[Engine]) -> list[Engine]:
        """Those that make progress, if there are any."""
        heard = [each for each in engines if each.seen > self.beats - SILENT_BEATS]
        return [each for each in heard if not each.status.load.stalled] or heard or engines

    def _choose(self, engines: list[Engine], request: Request) -> Engine:
        if len(engines) == 1:
            return engines[0]
        prefixes = prefix_hashes(request)
        most = min(engine.load for engine in engines) * BUSY_RATIO + BUSY_MARGIN
        calm = {engine.status.engine_id: engine for engine in engines if engine.load <= most}
        remembered = (self._engine_of.get(prefix) for prefix in reversed(prefixes))
        # For a new prefix, rendezvous hashing makes every gateway pick the same engine.
        chosen = next((name for name in remembered if name in calm), None) or max(
            calm, key=lambda name: blake2b(name.encode(), key=prefixes[0]).digest()
        )
        for prefix in prefixes:
            self._engine_of[prefix] = chosen
            self._engine_of.move_to_end(prefix)
        while len(self._engine_of) > REMEMBERED_PREFIXES:
            self._engine_of.popitem(last=False)
        return calm[chosen]


def owned(engine: Engine, request: Request) -> list[int]:
    status = engine.status
    return list(status.job_partitions if request.is_job else status.request_partitions)


def prefix_hashes(request: Request) -> list[bytes]:
    """Of the prompt's first 16, 32, 64... tokens, or of all if it has fewer."""
    tokens = array("i", request.prompt)
    digest = blake2b(request.cache_salt.encode(), digest_size=8)
    hashes: list[bytes] = []
    start, end = 0, SHORTEST_PREFIX
    while not hashes or end <= len(tokens):
        digest.update(tokens[start:end].tobytes())
        hashes.append(digest.digest())
        start, end = end, 2 * end
    return hashes
