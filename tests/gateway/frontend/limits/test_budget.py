"""The memory that open calls share."""

import asyncio

import pytest

from tailrace_gateway.frontend.limits.budget import MemoryBudget
from tailrace_gateway.frontend.request import Caller
from tailrace_shared.errors import RequestError, UnavailableError
from tests.support.frontends import SilentBus, make_frontend, open_stream, token_event

MIB = 1 << 20
NUM_TOKENS = 2000


def test_a_tenant_gets_half_of_the_budget_however_it_splits_its_calls():
    budget = MemoryBudget(100 * MIB)
    claims = [budget.claim(Caller(tenant="a", shares_gateway=True)) for _ in range(51)]
    for claim in claims[:50]:
        claim.resize(MIB)
    with pytest.raises(UnavailableError, match="--max-buffered-bytes"):
        claims[50].resize(MIB)
    budget.claim(Caller(tenant="b", shares_gateway=True)).resize(25 * MIB)
    for claim in claims:
        claim.release()
    assert budget.free == 75 * MIB


@pytest.mark.parametrize("keeps_up", [True, False])
async def test_a_stream_may_make_more_than_the_budget_only_if_it_is_read(model, keeps_up):
    bus = SilentBus()
    fields = {"prompt": "a", "logprobs": 20, "max_tokens": NUM_TOKENS, "stream": True}
    stream = await open_stream(make_frontend(model, bus), **fields)
    [request] = stream.call.requests
    budget = MemoryBudget(MIB)
    claim = budget.claim(Caller())
    claim.follow(stream)
    logprobs = []

    async def generate():
        for start in range(NUM_TOKENS):
            score = {"logprob": -start, "top_ids": [5] * 20, "top_logprobs": [0] * 20}
            is_last = start == NUM_TOKENS - 1
            stream.receive(
                token_event(request, start=start, token_id=5, is_last=is_last, scores=[score])
            )
            assert budget.free > 0
            await asyncio.sleep(0)

    async def read():
        async for deltas in claim.read(stream):
            logprobs.extend(score.logprob for delta in deltas for score in delta.scores)

    if keeps_up:
        await asyncio.gather(generate(), read())
        assert len(logprobs) == NUM_TOKENS
        assert not bus.cancelled
    else:
        await generate()
        with pytest.raises(RequestError, match="--max-buffered-bytes"):
            await read()
        assert len(logprobs) < NUM_TOKENS
        assert bus.cancelled
    assert logprobs == [-start for start in range(len(logprobs))]
    claim.release()
    assert budget.free == MIB
