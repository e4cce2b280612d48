"""A partition's progress, as it is kept in the consumer group's commit."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import NamedTuple

from tailrace_shared.errors import StartupError

LEDGER_VERSION = "1"
MAX_OPEN = 256  # so many gaps always fit the 4,096 characters that a broker allows


class Commit(NamedTuple):
    """`offset` is the first never started, so Kafka's lag is true. Of those below it, `metadata`
    lists the ones still open, as the gaps in hex going down from `offset`. The others are done.
    """

    offset: int
    metadata: str

    @classmethod
    def of(cls, offset: int, open_offsets: Iterable[int]) -> "Commit":
        descending = offset, *sorted(open_offsets, reverse=True)
        gaps = ",".join(f"{higher - lower:x}" for higher, lower in pairwise(descending))
        return cls(offset, f"{LEDGER_VERSION}:{gaps}")

    def open_offsets(self) -> list[int]:
        """Highest first. An operator's reset of the offsets leaves no metadata, and none open."""
        version, _, gaps = self.metadata.partition(":")
        if version not in ("", LEDGER_VERSION):
            raise StartupError(
                f"the consumer group's offsets have format {version[:20]!r}, and this release "
                f"reads {LEDGER_VERSION}: run the release that wrote them"
            )
        distances = accumulate(int(gap, 16) for gap in gaps.split(",") if gap)
        return [self.offset - distance for distance in distances]
