"""How a gateway's queue is shared."""

import asyncio
from types import SimpleNamespace

import pytest

from tailrace_gateway.frontend.call import Caller
from tailrace_gateway.frontend.limits.admission import Admission
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.errors import UnavailableError

A, B = SimpleNamespace(key="a"), SimpleNamespace(key="b")
JOBS = Caller("kafka", "topic-jobs", is_job=True)


@pytest.fixture
def admission():
    return Admission(SimpleNamespace(models=[A, B]), LimitSettings(max_num_queued_reqs=100))


async def test_jobs_wait_in_turn_for_their_models_part_and_leave_the_rest(admission):
    first = await admission.reserve(A, JOBS, 20)
    large, small = (asyncio.create_task(admission.reserve(A, JOBS, count)) for count in (20, 1))
    await admission.reserve(B, JOBS, 25)
    for _ in range(55):
        await admission.reserve(A, Caller(), 1)
    await asyncio.sleep(0)
    assert (large.done(), small.done()) == (False, False)
    admission.release(first)
    assert [each.sequences for each in await asyncio.gather(large, small)] == [20, 1]


@pytest.mark.parametrize(("model", "caller"), [(B, Caller()), (A, Caller(tenant="other"))])
async def test_a_full_queue_has_room_for_another_model_or_tenant(admission, model, caller):
    await admission.reserve(A, Caller(), 2000)
    with pytest.raises(UnavailableError, match="--max-num-queued-reqs"):
        await admission.reserve(A, Caller(), 1)
    for _ in range(25):
        await admission.reserve(model, caller, 1)
    with pytest.raises(UnavailableError, match="--max-num-queued-reqs"):
        await admission.reserve(model, caller, 1)
