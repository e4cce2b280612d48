"""Reads the outcome of a gRPC call."""

import grpc
import pytest


async def failure(call):
    """The status code and the message of a call that must fail."""
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value.code(), caught.value.details()


async def drain(call):
    return [each async for each in call]
