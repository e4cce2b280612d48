"""Chooses among engines: by the prompt's prefix, or by load if that prefix's engine is busy."""

from array import array
from collections import OrderedDict
from collections.abc import Mapping
from hashlib import blake2b

from tailrace_shared.v1.events_pb2 import Request

SHORTEST_PREFIX_TOKENS = 16
MAX_REMEMBERED_PREFIXES = 100_000
# An engine is busy when its load is above BUSY_RATIO times the lowest load, plus BUSY_MARGIN.
BUSY_RATIO = 1.25
BUSY_MARGIN = 4


class Balancer:
    def __init__(self) -> None:
        self._engine_id_by_prefix: OrderedDict[bytes, str] = OrderedDict()

    def choose(self, loads: Mapping[str, int], request: Request) -> str:
        """`loads` has the number of open requests of each engine that may be chosen, by its id."""
        if len(loads) == 1:
            return next(iter(loads))
        prefixes = prefix_hashes(request)
        max_load = min(loads.values()) * BUSY_RATIO + BUSY_MARGIN
        not_busy = {engine_id for engine_id, load in loads.items() if load <= max_load}
        for prefix in reversed(prefixes):
            engine_id = self._engine_id_by_prefix.get(prefix)
            if engine_id in not_busy:
                break
        else:
            # For a new prefix, rendezvous hashing makes every gateway pick the same engine.
            engine_id = max(
                not_busy, key=lambda name: blake2b(name.encode(), key=prefixes[0]).digest()
            )
        self._remember(prefixes, engine_id)
        return engine_id

    def _remember(self, prefixes: list[bytes], engine_id: str) -> None:
        for prefix in prefixes:
            self._engine_id_by_prefix[prefix] = engine_id
            self._engine_id_by_prefix.move_to_end(prefix)
        while len(self._engine_id_by_prefix) > MAX_REMEMBERED_PREFIXES:
            self._engine_id_by_prefix.popitem(last=False)


def prefix_hashes(request: Request) -> list[bytes]:
    """Hashes of the prompt's first 16, 32, 64... tokens. A shorter prompt is hashed whole.

    An image counts in each prefix that has its first token.
    """
    tokens = array("i", request.prompt)
    digest = blake2b(request.cache_salt.encode(), digest_size=8)
    hashes: list[bytes] = []
    start = 0
    end = SHORTEST_PREFIX_TOKENS
    while not hashes or end <= len(tokens):
        digest.update(tokens[start:end].tobytes())
        for image in request.images:
            if any(start <= span.start < end for span in image.spans[:1]):
                digest.update(image.digest)
        hashes.append(digest.digest())
        start = end
        end *= 2
    return hashes
