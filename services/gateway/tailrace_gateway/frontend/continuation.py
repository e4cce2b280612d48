"""Requests that go on from the tokens that a gateway already has."""

import os
from collections.abc import Sequence

from tailrace_shared.events import CONTINUATION_VERSION, FORMAT_VERSION, ID_BYTES
from tailrace_shared.v1.events_pb2 import Request


def continuation(
    earlier: Request, tokens: Sequence[int], fingerprint: str, deadline_ms: int
) -> Request:
    """It has a new id, so whatever an engine still writes for the earlier one is ignored."""
    request = Request()
    request.CopyFrom(earlier)
    request.id = os.urandom(ID_BYTES)
    request.version = CONTINUATION_VERSION if tokens else FORMAT_VERSION
    request.generated[:] = tokens
    request.fingerprint = fingerprint
    request.deadline_ms = deadline_ms
    request.ClearField("context")
    request.ClearField("reply")
    return request
