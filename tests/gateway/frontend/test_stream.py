"""A reader that falls behind."""

from types import SimpleNamespace

import pytest

from tailrace_gateway.frontend import stream as streams
from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.catalog import Model
from tailrace_gateway.frontend.output.detokenizer import DetokenizeOptions
from tailrace_shared.errors import UnavailableError
from tailrace_shared.v1 import events_pb2 as pb

COUNT = 20_000


def flooded(context):
    """A stream that has been sent COUNT tokens and read none, and what it cancelled."""
    tokenizer = SimpleNamespace(special_ids=frozenset(), token_bytes=lambda token: b"x")
    cancelled = []
    bus = SimpleNamespace(cancel=lambda request, _: cancelled.append(request), release=len)
    request = pb.Request(id=b"1", context=context)
    call = Call(Model("m", ("m",), tokenizer), [[1]], [request], DetokenizeOptions(), None, 60)
    stream = streams.Stream(bus, call, lambda _: None)
    for start in range(COUNT):
        finish = pb.FINISH_REASON_LENGTH if start == COUNT - 1 else 0
        stream.receive(pb.Event(request_id=b"1", start=start, tokens={"ids": [1]}, finish=finish))
    return stream, cancelled


async def test_its_deltas_merge_and_nothing_is_lost():
    stream, cancelled = flooded(b"")
    [deltas] = [each async for each in stream]
    assert len(deltas) == streams.MAX_UNREAD
    assert ("".join(delta.text for delta in deltas), cancelled) == ("x" * COUNT, [])


async def test_a_resumable_one_is_told_to_resume_and_its_call_runs_on():
    stream, cancelled = flooded(b"context")
    assert [delta.text for delta in await anext(stream)] == ["x"] * streams.MAX_UNREAD_RESUMABLE
    with pytest.raises(UnavailableError, match="resume"):
        await anext(stream)
    assert not cancelled
