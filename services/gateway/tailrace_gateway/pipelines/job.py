"""A job's record, the form in which it waits in another topic, and the results that it writes."""

import hashlib
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ValidationError

from tailrace_gateway.apis.batch import Ticket
from tailrace_gateway.apis.encoding import Json
from tailrace_shared.bus.kafka.client.writer import Writer
from tailrace_shared.bus.kafka.records import VERSION_HEADER, Headers, Record
from tailrace_shared.errors import RequestError

ORIGIN_HEADER = "tailrace-origin"


class Origin(BaseModel):
    """A stored format: the first header of a job in a waiting topic."""

    version: Literal[1] = 1
    topic: str
    partition: int
    offset: int
    attempt: int  # the last one that it ran under


@dataclass
class Job:
    """The record as its producer wrote it, wherever it has waited since."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers
    attempt: int

    @classmethod
    def read(cls, record: Record, generation: int, *, has_waited: bool) -> "Job":
        headers = record.headers
        origin = Origin(
            topic=record.topic, partition=record.partition, offset=record.offset, attempt=0
        )
        if has_waited:
            try:
                origin = Origin.model_validate_json(dict(headers[:1]).get(ORIGIN_HEADER) or b"")
            except ValidationError:
                raise RequestError(f"the job has no {ORIGIN_HEADER} header of version 1") from None
            headers = headers[1:]
        return cls(
            topic=origin.topic,
            partition=origin.partition,
            offset=origin.offset,
            timestamp=record.timestamp,
            key=record.key,
            value=record.value,
            headers=headers,
            attempt=origin.attempt + generation,
        )

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(f"{self.topic}:{self.partition}:{self.offset}".encode()).digest()

    def headers_for_waiting(self) -> Headers:
        origin = Origin(
            topic=self.topic, partition=self.partition, offset=self.offset, attempt=self.attempt
        )
        return [(ORIGIN_HEADER, origin.model_dump_json().encode()), *self.headers]


class Reply:
    """The records that a job writes."""

    def __init__(self, writer: Writer, topic: str, job: Job, ticket: Ticket) -> None:
        self._writer = writer
        self._topic = topic
        self._job = job
        self._ticket = ticket
        self._count = 0

    def start_again(self) -> None:
        """The chunks that follow must not pass for more of those that were sent."""
        if self._count:
            self._job.attempt += 1
            self._count = 0

    async def chunk(self, chunk: Json) -> None:
        await self.send(self._ticket.result(chunk), final=False)

    async def send(self, value: bytes, *, final: bool = True) -> None:
        headers = [
            *self._job.headers,
            VERSION_HEADER,
            ("attempt", b"%d" % self._job.attempt),
            ("seq", b"%d" % self._count),
            ("final", b"true" if final else b"false"),
        ]
        key = str(self._ticket.custom_id).encode()
        await self._writer.append(self._topic, None, value, key, headers)
        self._count += 1
