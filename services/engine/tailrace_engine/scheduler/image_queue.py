"""Gets requests the features of their images: from the encoder cache, or from the vision tower.

A request that lacks some is *parked* here. It holds no row and no block, and others overtake it. It
then holds its features until it has computed their tokens, whatever the cache evicts.
"""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from tailrace_engine.messages import Image
from tailrace_engine.scheduler.plan import Chunk, Encoder, Encoding, Features, ImageFeatures
from tailrace_engine.scheduler.request import Request

CACHE_BYTES = 512 << 20
# The tower rests while requests that have all their features hold this much.
MAX_READY_BYTES = 512 << 20

Key = tuple[str, bytes, int]  # a namespace, and an image's digest and number of tokens


class Job(NamedTuple):
    key: Key
    image: Image
    encoding: Encoding


class Unparked(NamedTuple):
    request: Request
    error: str = ""


class ImageQueue:
    def __init__(self, encoder: Encoder, *, caches: bool) -> None:
        self._encoder = encoder
        self._cache: OrderedDict[Key, Features] = OrderedDict()
        self._cache_capacity = CACHE_BYTES if caches else 0
        self._free_cache_bytes = self._cache_capacity
        self._held: dict[Request, dict[Key, Features]] = {}
        self._parked: dict[Request, dict[Key, Image]] = {}  # with what each still lacks
        self._job: Job | None = None
        self._counts = Counter[str]()
        self._turns = itertools.count(1)
        self._last_turns: dict[str, int] = {}  # by tenant

    @property
    def num_parked(self) -> int:
        return len(self._parked)

    def is_parked(self, request: Request) -> bool:
        return request in self._parked

    def hold_or_park(self, request: Request, position: int) -> bool:
        """Return whether the request has all that it needs from `position` on, or else park it."""
        held = self._held.setdefault(request, {})
        missing = {}
        for image in request.images:
            key = key_of(request, image)
            if image.stop <= position or key in held:
                continue
            if key in self._cache:
                self._cache.move_to_end(key)
                held[key] = self._cache[key]
            else:
                missing[key] = image
        if missing:
            self._parked[request] = missing
        return not missing

    def features_in(self, request: Request, chunk: Chunk) -> Iterator[ImageFeatures]:
        for image in request.images:
            first_row = 0
            for span in image.spans:
                start = max(span.start, chunk.start)
                stop = min(span.stop, chunk.start + chunk.size)
                if start < stop:
                    features = self._held[request][key_of(request, image)]
                    offset = first_row - span.start
                    yield ImageFeatures(chunk.row, start, features[offset + start : offset + stop])
                first_row += len(span)

    def release(self, request: Request) -> None:
        """The request has ended, or has computed all of its images."""
        self._held.pop(request, None)
        if self._parked.pop(request, None) and self._job and not self._waiting_for(self._job.key):
            self._job.encoding.cancel()
            self._job = None

    def advance(self, num_tokens: int, *, may_wait: bool) -> list[Unparked]:
        """Let the tower work, and return the requests that need it no more."""
        job = self._job or self._start_next()
        if job is None:
            return []
        try:
            features = job.encoding.advance(num_tokens, may_wait=may_wait)
        except ValueError as error:
            return self._fail(job, str(error))
        if features is None:
            return []
        if len(features) != job.image.num_tokens:
            return self._fail(job, f"it gives {len(features)} tokens, not {job.image.num_tokens}")
        return self._finish(job, features)

    def take_counts(self) -> dict[str, int]:
        counts = dict(self._counts)
        self._counts.clear()
        return counts

    def _start_next(self) -> Job | None:
        """Interactive requests come before jobs, and tenants take turns."""
        ready = [held for request, held in self._held.items() if request not in self._parked]
        ready_bytes = sum(features.nbytes for held in ready for features in held.values())
        if not self._parked or ready_bytes >= MAX_READY_BYTES:
            return None
        request = min(
            self._parked,
            key=lambda each: (each.is_job, self._last_turns.get(each.tenant, 0), each.urgency),
        )
        self._last_turns[request.tenant] = next(self._turns)
        key, image = next(iter(self._parked[request].items()))
        self._job = Job(key, image, self._encoder(image))
        return self._job

    def _finish(self, job: Job, features: Features) -> list[Unparked]:
        self._job = None
        self._counts["encoded_images"] += 1
        self._add_to_cache(job.key, features)
        unparked = []
        for request in self._waiting_for(job.key):
            self._held[request][job.key] = features
            del self._parked[request][job.key]
            if not self._parked[request]:
                del self._parked[request]
                unparked.append(Unparked(request))
        return unparked

    def _fail(self, job: Job, reason: str) -> list[Unparked]:
        self._job = None
        failed = self._waiting_for(job.key)
        for request in failed:
            self.release(request)
        return [Unparked(request, f"an image cannot be encoded: {reason}") for request in failed]

    def _waiting_for(self, key: Key) -> list[Request]:
        return [request for request, missing in self._parked.items() if key in missing]

    def _add_to_cache(self, key: Key, features: Features) -> None:
        if features.nbytes > self._cache_capacity:
            return
        self._cache[key] = features
        self._free_cache_bytes -= features.nbytes
        while self._free_cache_bytes < 0:
            _, evicted = self._cache.popitem(last=False)
            self._free_cache_bytes += evicted.nbytes


def key_of(request: Request, image: Image) -> Key:
    return request.namespace, image.digest, image.num_tokens
