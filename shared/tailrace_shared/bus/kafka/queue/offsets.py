"""A partition's progress, as it is kept in the consumer group's commit."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import NamedTuple

from tailrace_shared.errors import StartupError

LEDGER_VERSION = "1"
METADATA_CHARACTERS = 4096  # that a broker allows
MAX_OPEN = 256  # so many gaps always fit
OVERTAKEN = ","  # an empty last gap, which readers that do not know it pass over


class Commit(NamedTuple):
    """`offset` is the first never started, so Kafka's lag is true. Of those below it, `metadata`
    lists the ones still open, as the gaps in hex going down from `offset`. The others are done.
    """

    offset: int
    metadata: str

    @classmethod
    def of(cls, offset: int, open_offsets: Iterable[int], *, overtaken: bool = False) -> "Commit":
        """If the open offsets do not all fit, the commit stops short of some."""
        below = sorted((each for each in open_offsets if each < offset), reverse=True)
        gaps = ",".join(f"{higher - lower:x}" for higher, lower in pairwise([offset, *below]))
        metadata = f"{LEDGER_VERSION}:{gaps}{OVERTAKEN if overtaken else ''}"
        if len(metadata) > METADATA_CHARACTERS:
            return cls.of(below[-MAX_OPEN - 1], below, overtaken=True)
        return cls(offset, metadata)

    @property
    def overtaken(self) -> bool:
        """Whether records from `offset` on may have been begun, out of their turn."""
        return self.metadata.endswith(OVERTAKEN)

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


NO_COMMIT = Commit(0, "")


def surely_fits(count: int, span: int) -> bool:
    """Whether a commit can list `count` open offsets, wherever they lie among `span` records."""
    # On average a gap has at most one digit more than the average gap, and a comma follows it.
    characters = count * (len(f"{span // count:x}") + 2)
    return count <= MAX_OPEN or characters <= METADATA_CHARACTERS - 32
