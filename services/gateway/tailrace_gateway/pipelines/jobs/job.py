"""A job's record, the form in which it waits in another topic, and the results that it writes."""

import hashlib
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import BaseModel, ValidationError

from tailrace_gateway.apis.batch import LineIdentity
from tailrace_gateway.apis.encoding import Json
from tailrace_shared.bus.kafka.client.writer import Writer
from tailrace_shared.bus.kafka.records import (
    VERSION_HEADER,
    Headers,
    Output,
    OversizeError,
    Record,
    RefusedError,
    source_of,
)
from tailrace_shared.errors import RequestError, TooLargeError

ORIGIN_HEADER = "tailrace-origin"


class Origin(BaseModel):
    """Where a job came from. It is the first header of a job in a waiting topic, and is stored."""

    version: Literal[1] = 1
    topic: str
    partition: int
    offset: int
    attempt: int  # the number of its last attempt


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
    attempt: int  # It grows whenever the job may start again.

    @classmethod
    def read(cls, record: Record, generation: int, *, has_waited: bool) -> "Job":
        """`generation` is the consumer group's. `has_waited` means a waiting topic's record."""
        headers = record.headers
        origin = Origin(
            topic=record.topic, partition=record.partition, offset=record.offset, attempt=0
        )
        if has_waited:
            first_header = dict(headers[:1])
            try:
                origin = Origin.model_validate_json(first_header.get(ORIGIN_HEADER) or b"")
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
        return hashlib.sha256(source_of(self).encode()).digest()

    def headers_for_waiting(self) -> Headers:
        origin = Origin(
            topic=self.topic, partition=self.partition, offset=self.offset, attempt=self.attempt
        )
        return [(ORIGIN_HEADER, origin.model_dump_json().encode()), *self.headers]


class Reply:
    """A job's records: any chunks, and then its result. They are numbered by `seq`."""

    def __init__(self, writer: Writer, topic: str, job: Job, identity: LineIdentity) -> None:
        self._writer = writer
        self._topic = topic
        self._job = job
        self._identity = identity
        self._num_sent = 0

    def start_again(self) -> None:
        """Begin a new attempt, so that consumers do not join its chunks to those already sent."""
        if self._num_sent:
            self._job.attempt += 1
            self._num_sent = 0

    async def send_chunk(self, chunk: Json) -> None:
        """Chunks are never in a transaction, which would hold them back from their readers."""
        value = self._identity.encode_result(chunk)
        output = self._output(value, final=False)
        await self._writer.append(self._topic, None, value, output.key, output.headers)
        self._num_sent += 1

    def result(self, response: Json, line: Json) -> Output:
        def replace_refused(error: RefusedError) -> Output:
            if isinstance(error, OversizeError):
                return self.failure(too_large(error), line)
            return self._dead_letter(error)

        output = self._output(self._identity.encode_result(response), final=True)
        return replace(output, instead=replace_refused)

    def failure(self, error: RequestError, line: Json) -> Output:
        output = self._output(self._identity.encode_error(error, line), final=True)
        return replace(output, instead=self._dead_letter)

    def _dead_letter(self, error: RefusedError) -> Output:
        return self._writer.dead_letter_for(self._job, f"its result cannot be sent: {error}")

    def _output(self, value: bytes, *, final: bool) -> Output:
        headers = [
            *self._job.headers,
            VERSION_HEADER,
            ("attempt", b"%d" % self._job.attempt),
            ("seq", b"%d" % self._num_sent),
            ("final", b"true" if final else b"false"),
        ]
        key = str(self._identity.custom_id).encode()
        return Output(topic=self._topic, value=value, key=key, headers=headers)


def too_large(error: OversizeError) -> TooLargeError:
    return TooLargeError(f"the result cannot be sent: {error}")
