"""How a partition's progress is stored in the consumer group's commit. This is a stored format."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import NamedTuple

from tailrace_shared.errors import StartupError

METADATA_VERSION = "1"
MAX_METADATA_CHARACTERS = 4096  # the brokers' default for offset.metadata.max.bytes
METADATA_MARGIN_CHARACTERS = 32
ALWAYS_LISTABLE = 256  # this many open offsets fit in the metadata, however far apart they are
OUT_OF_ORDER_MARK = ","  # a release that does not know it reads an empty gap, and skips that


class Commit(NamedTuple):
    """The committed offset of a partition, and the metadata that goes with it.

    `offset` is the first record that was not begun, so the lag that Kafka reports is true.
    `metadata` lists the records below it that are still open, and all the others are done. It holds
    a version and the gaps between the open offsets, in hex, going down from `offset`. For example,
    Commit(40, "1:1,1e") says that 39 and 9 are open.
    """

    offset: int
    metadata: str

    @classmethod
    def of(
        cls, offset: int, open_offsets: Iterable[int], *, out_of_order: bool = False
    ) -> "Commit":
        """If the open offsets do not all fit, commit a lower offset and mark it as out of order."""
        below = sorted((each for each in open_offsets if each < offset), reverse=True)
        gaps = ",".join(f"{higher - lower:x}" for higher, lower in pairwise([offset, *below]))
        metadata = f"{METADATA_VERSION}:{gaps}"
        if out_of_order:
            metadata += OUT_OF_ORDER_MARK
        if len(metadata) > MAX_METADATA_CHARACTERS:
            first_unlisted = below[-ALWAYS_LISTABLE - 1]
            return cls.of(first_unlisted, below, out_of_order=True)
        return cls(offset, metadata)

    @property
    def out_of_order(self) -> bool:
        """Whether some records from `offset` on may have been begun too."""
        return self.metadata.endswith(OUT_OF_ORDER_MARK)

    def open_offsets(self) -> list[int]:
        """The open offsets, highest first. An operator's reset leaves no metadata, and so none."""
        version, _, gaps = self.metadata.partition(":")
        if version not in ("", METADATA_VERSION):
            raise StartupError(
                f"the consumer group's offsets have format {version[:20]!r}, and this release "
                f"reads {METADATA_VERSION}: run the release that wrote them"
            )
        distances = accumulate(int(gap, 16) for gap in gaps.split(",") if gap)
        return [self.offset - distance for distance in distances]


NO_COMMIT = Commit(0, "")


def always_fits(count: int, span: int) -> bool:
    """Whether a commit can list `count` open offsets, wherever they lie among `span` records."""
    # On average a gap has at most one digit more than the average gap, and a comma follows it.
    characters = count * (len(f"{span // count:x}") + 2)
    room = MAX_METADATA_CHARACTERS - METADATA_MARGIN_CHARACTERS
    return count <= ALWAYS_LISTABLE or characters <= room
