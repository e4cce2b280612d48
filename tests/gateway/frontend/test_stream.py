"""A reader that falls behind."""

import pytest

from tailrace_gateway.frontend.stream import MAX_UNREAD, MAX_UNREAD_RESUMABLE
from tailrace_shared.errors import UnavailableError
from tests.support.frontends import SilentBus, make_frontend, open_stream, token_event

NUM_TOKENS = 20_000


async def unread_stream(model, bus, *, resumable):
    """A stream that has received NUM_TOKENS tokens of "x", and whose reader has read none."""
    frontend = make_frontend(model, bus)
    stream = await open_stream(frontend, prompt="a", stream=True, resumable=resumable)
    [request] = stream.call.requests
    [[x]] = await model.tokenizer.encode(["x"], add_special_tokens=False)
    for start in range(NUM_TOKENS):
        is_last = start == NUM_TOKENS - 1
        stream.receive(token_event(request, start=start, token_id=x, is_last=is_last))
    return stream


async def test_unread_deltas_merge_and_nothing_is_lost(model):
    bus = SilentBus()
    stream = await unread_stream(model, bus, resumable=False)
    [deltas] = [each async for each in stream]
    assert len(deltas) == MAX_UNREAD
    assert "".join(part for delta in deltas for part in delta.parts) == "x" * NUM_TOKENS
    assert not bus.cancelled


async def test_a_resumable_streams_reader_is_told_to_resume_and_its_call_runs_on(model):
    bus = SilentBus()
    stream = await unread_stream(model, bus, resumable=True)
    assert [delta.parts for delta in await anext(stream)] == [["x"]] * MAX_UNREAD_RESUMABLE
    with pytest.raises(UnavailableError, match="resume"):
        await anext(stream)
    assert not bus.cancelled
