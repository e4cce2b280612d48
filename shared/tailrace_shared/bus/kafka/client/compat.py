"""Reads records whose header names are not UTF-8, on which aiokafka would fail for ever."""

from typing import Any

from aiokafka.consumer import fetcher
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import _MemoryRecordsPy


class Buffer(bytearray):
    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return Buffer(part) if isinstance(index, slice) else part

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)


class Batch(_DefaultRecordBatchPy):  # type: ignore[misc]
    def _maybe_uncompress(self) -> None:
        super()._maybe_uncompress()
        self._buffer: bytearray = Buffer(self._buffer)


class Records(_MemoryRecordsPy):  # type: ignore[misc]
    def next_batch(self) -> Any:
        raw, batch = self._next_slice, super().next_batch()
        return Batch(raw) if raw and raw[self.MAGIC_OFFSET] >= 2 else batch


def install() -> None:
    """For the whole process, and slower, so only once such a record has been met."""
    fetcher.MemoryRecords = Records
