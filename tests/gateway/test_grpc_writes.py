import asyncio
from types import SimpleNamespace

import grpc
import pytest

from tailrace_gateway.grpc.timeouts import write


async def test_a_write_to_a_client_that_has_just_left_ends_as_a_cancel():
    async def fail(message):
        asyncio.get_running_loop().call_soon(writing.cancel)
        raise grpc.aio.InternalError

    writing = asyncio.create_task(write(SimpleNamespace(write=fail), "a", seconds=60))
    with pytest.raises(asyncio.CancelledError):
        await writing
