"""Header names that are not UTF-8. aiokafka raises on such a record, and never gets past it."""

from typing import Any

from aiokafka.consumer import fetcher
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import _MemoryRecordsPy


def tolerate_invalid_header_names() -> None:
    """Make every consumer in this process replace the invalid bytes in header names.

    This selects a slower parser, so call it only after a fetch has raised UnicodeDecodeError.
    """
    fetcher.MemoryRecords = LenientRecords


class LenientBuffer(bytearray):
    """Bytes whose slices decode with replacement characters where they would raise."""

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return LenientBuffer(part) if isinstance(index, slice) else part

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)


class LenientBatch(_DefaultRecordBatchPy):  # type: ignore[misc]
    def _maybe_uncompress(self) -> None:
        super()._maybe_uncompress()
        self._buffer: bytearray = LenientBuffer(self._buffer)


class LenientRecords(_MemoryRecordsPy):  # type: ignore[misc]
    def next_batch(self) -> Any:
        raw = self._next_slice
        batch = super().next_batch()
        if raw and raw[self.MAGIC_OFFSET] >= 2:  # older formats have no headers
            return LenientBatch(raw)
        return batch
