"""Kafka's records, partitions and topics as plain types, and how a record is parsed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from google.protobuf.message import DecodeError

from tailrace_shared.events import FORMAT_VERSION, IMAGES_VERSION
from tailrace_shared.v1.events_pb2 import Control, EventBatch, Request

Versioned = TypeVar("Versioned", Control, EventBatch, Request)
Headers = Sequence[tuple[str, bytes | None]]
VERSION_HEADER = ("tailrace-version", str(FORMAT_VERSION).encode())


class Partition(NamedTuple):
    topic: str
    partition: int


@dataclass(frozen=True)
class TopicInfo:
    partitions: int
    replicas: int
    id: bytes  # changes when the topic is recreated; empty before Kafka 2.8


class Record(Protocol):
    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers


class MalformedError(Exception):
    """A record cannot be read. The message says why."""


class RefusedError(Exception):
    """Kafka will never take a record, however often it is sent. The message says why."""


class BadRecordError(RefusedError):
    """The topic refuses this record, and may take others."""


class OversizeError(BadRecordError):
    """The record is larger than its topic allows."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Output:
    """A record to store, and what to do if Kafka refuses it."""

    topic: str
    value: bytes | None
    key: bytes | None = None
    headers: Headers = ()
    partition: int | None = None  # By default the key decides.
    # Gives the record to store in its place, or None to store nothing. Without this function, or
    # if it raises the error again, the record waits for an operator to fix the topic.
    instead: Callable[[RefusedError], "Output | None"] | None = None
    on_stored: Callable[[], None] = lambda: None


def is_tombstone(record: Record) -> bool:
    """Whether the record deletes its key from a compacted topic."""
    return record.value is None and record.key is not None


def source_of(record: Record) -> str:
    return f"{record.topic}:{record.partition}:{record.offset}"


def parse(kind: type[Versioned], value: bytes | None) -> Versioned:
    """Raises MalformedError unless `value` is a `kind` in a version that this release reads."""
    if not value:
        raise MalformedError("the record is empty")
    try:
        message = kind.FromString(value)
    except DecodeError:
        raise MalformedError(f"the record is not a tailrace.v1.{kind.__name__}") from None
    latest = IMAGES_VERSION if kind is Request else FORMAT_VERSION
    if not 1 <= message.version <= latest:
        raise MalformedError(
            f"the record has format version {message.version}; this release reads up to {latest}"
        )
    return message
