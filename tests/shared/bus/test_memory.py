"""The cap on the resumable streams that the in-memory bus keeps."""

import asyncio
import os
from types import SimpleNamespace

import pytest

from tailrace.runtime.lifecycle import running
from tailrace_shared.bus.memory import MemoryBus
from tailrace_shared.errors import ExpiredStreamError, RequestError
from tailrace_shared.events import now_ms
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.v1 import events_pb2 as pb


async def test_ended_streams_are_evicted_first_and_a_live_reader_loses_nothing():
    bus = MemoryBus(LifetimeSettings(max_resume_bytes=100_000))
    worker = SimpleNamespace(card=pb.ModelCard(key="m"), start=lambda *_: None)
    received = []

    async def submit():
        request = pb.Request(id=os.urandom(16), context=b"c", deadline_ms=now_ms() + 60_000)
        return request, await bus.submit("m", [request], received.append)

    def emit(request, size):
        bus.emit([pb.Event(request_id=request.id, tokens={"ids": [1] * size})])

    async with running(bus.serve(worker)):
        await bus.serving.wait()
        small, small_at = await submit()
        large, large_at = await submit()
        ended, ended_at = await submit()
        emit(ended, 50_000)
        bus.release([ended])
        emit(large, 50_000)
        with pytest.raises(ExpiredStreamError):
            await bus.lookup(ended_at)
        replay = bus.replay(await bus.lookup(large_at))
        assert await anext(replay) == received[1:]
        waiting = asyncio.ensure_future(anext(replay))
        await asyncio.sleep(0)
        emit(large, 50_000)
        with pytest.raises(RequestError, match="--max-resume-bytes"):
            await waiting
        emit(large, 1)
        assert await bus.lookup(small_at) == small
        assert len(received) == 4
