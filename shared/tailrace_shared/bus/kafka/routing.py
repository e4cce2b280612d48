"""Follows the engines' heartbeats, and chooses a live engine's partition for each request.

Time is counted in heartbeats: those that this service sent to the control topic and read back. So
when the service itself stalls or loses Kafka, it does not take the engines for dead.
"""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from tailrace_shared.bus.balancer import Balancer
from tailrace_shared.fleet import CONTINUATION, context_needed, fingerprint_for, shortfall
from tailrace_shared.v1.events_pb2 import EngineStatus, Request

HEARTBEATS_UNTIL_SUSPECT = 4  # an engine that is silent for so long may be frozen or dead
HEARTBEATS_UNTIL_DEAD = 20


@dataclass(slots=True)
class KnownEngine:
    status: EngineStatus
    heard_at: int  # `Router.heartbeats` when the status arrived
    sent_since: set[bytes] = field(default_factory=set)  # open requests that the status omits

    @property
    def load(self) -> int:
        return self.status.load.running + self.status.load.waiting + len(self.sent_since)

    def partitions_for(self, request: Request) -> Sequence[int]:
        """The partitions that the engine reads in the topic where this request belongs."""
        return self.status.job_partitions if request.is_job else self.status.request_partitions


class Router:
    def __init__(self) -> None:
        self.heartbeats = 0  # the owner adds 1 for each of its own heartbeats that it reads back
        self._engines: dict[str, KnownEngine] = {}
        self._balancer = Balancer()
        self._round_robin = itertools.count(random.randrange(1000))

    def update(self, status: EngineStatus) -> None:
        """Record an engine's status, and forget the engines that are gone."""
        self._engines[status.engine_id] = KnownEngine(status, heard_at=self.heartbeats)
        self._engines = {engine.status.engine_id: engine for engine in self.live()}

    def live(self, model_key: str | None = None) -> list[KnownEngine]:
        """The engines of one model, or of all models, that are neither dead nor leaving."""
        dead_at = self.heartbeats - HEARTBEATS_UNTIL_DEAD
        return [
            engine
            for engine in self._engines.values()
            if engine.heard_at > dead_at
            and not engine.status.leaving
            and model_key in (None, engine.status.card.key)
        ]

    def release(self, requests: Sequence[Request]) -> None:
        """Stop counting these requests in their engines' load."""
        for engine in self._engines.values():
            engine.sent_since.difference_update(request.id for request in requests)

    def shortfall(self, model_key: str, request: Request) -> str | None:
        """What the model's engines lack to serve the request, or None if one of them can."""
        cards = [engine.status.card for engine in self.live(model_key)]
        # An engine that has the adapter comes closest, so its shortfall is the one to report.
        cards.sort(key=lambda card: request.adapter not in card.adapters)
        shortfalls = [shortfall(request, card, request.fingerprint) for card in cards]
        if shortfalls and all(shortfalls):
            return shortfalls[0]
        return None

    def pin_weights(self, model_key: str, requests: Sequence[Request]) -> None:
        """Set one fingerprint on all the requests of a call, so that they get the same weights.

        A single request needs none: its first output fixes its weights.
        """
        if len(requests) == 1 or requests[0].fingerprint:
            return
        any_card = self.live(model_key)[0].status.card
        largest = max(requests, key=lambda request: context_needed(request, any_card))
        engines = self._healthiest(self._able_to_serve(model_key, largest))
        if not engines:
            return
        card = self._choose(engines, largest).status.card
        for request in requests:
            request.fingerprint = fingerprint_for(largest, card)

    def choose_partition(self, model_key: str, samples: Sequence[Request]) -> int | None:
        """The partition for requests that share one prompt, which now count in its engine's load.

        None if no engine that can serve them has a partition.
        """
        request = max(samples, key=lambda sample: sample.version)
        able = self._able_to_serve(model_key, request)
        reachable = [engine for engine in able if engine.partitions_for(request)]
        if not reachable:
            return None
        engine = self._choose(self._healthiest(reachable), request)
        engine.sent_since.update(sample.id for sample in samples)
        partitions = engine.partitions_for(request)
        return partitions[next(self._round_robin) % len(partitions)]

    def is_silent(self, engine: KnownEngine) -> bool:
        return engine.heard_at <= self.heartbeats - HEARTBEATS_UNTIL_SUSPECT

    def all_read_copies(self, model_key: str) -> bool:
        """An engine of release 920afdb rejects a copy of a request, should it inherit one."""
        return all(CONTINUATION in engine.status.card.features for engine in self.live(model_key))

    def has_healthy_engine_for(self, model_key: str, copy: Request) -> bool:
        return any(
            engine.partitions_for(copy)
            and not (self.is_silent(engine) or engine.status.load.stalled)
            for engine in self._able_to_serve(model_key, copy)
        )

    def _able_to_serve(self, model_key: str, request: Request) -> list[KnownEngine]:
        return [
            engine
            for engine in self.live(model_key)
            if not shortfall(request, engine.status.card, request.fingerprint)
        ]

    def _healthiest(self, engines: list[KnownEngine]) -> list[KnownEngine]:
        """Leave out silent engines and then stalled ones, unless that would leave none."""
        responsive = [engine for engine in engines if not self.is_silent(engine)]
        progressing = [engine for engine in responsive if not engine.status.load.stalled]
        return progressing or responsive or engines

    def _choose(self, engines: list[KnownEngine], request: Request) -> KnownEngine:
        by_id = {engine.status.engine_id: engine for engine in engines}
        loads = {engine_id: engine.load for engine_id, engine in by_id.items()}
        return by_id[self._balancer.choose(loads, request)]
