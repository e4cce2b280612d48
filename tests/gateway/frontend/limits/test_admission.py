"""How a gateway's queue is shared."""

import asyncio
from types import SimpleNamespace

import pytest

from tailrace_gateway.frontend.limits.admission import Admission
from tailrace_gateway.frontend.request import Caller
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.errors import UnavailableError

MODEL_A = SimpleNamespace(key="a")
MODEL_B = SimpleNamespace(key="b")
JOB = Caller(transport="kafka", tenant="topic-jobs", is_job=True)


@pytest.fixture
def admission():
    catalog = SimpleNamespace(models=[MODEL_A, MODEL_B])
    return Admission(catalog, LimitSettings(max_num_queued_reqs=100))


async def test_jobs_wait_in_order_for_their_models_share_and_leave_room_for_other_calls(admission):
    first = await admission.reserve(MODEL_A, JOB, 20)
    large = asyncio.create_task(admission.reserve(MODEL_A, JOB, 20))
    small = asyncio.create_task(admission.reserve(MODEL_A, JOB, 1))
    await admission.reserve(MODEL_B, JOB, 25)
    for _ in range(55):
        await admission.reserve(MODEL_A, Caller(), 1)
    await asyncio.sleep(0)
    assert not large.done()
    assert not small.done()
    admission.release(first)
    reservations = await asyncio.gather(large, small)
    assert [each.num_sequences for each in reservations] == [20, 1]


@pytest.mark.parametrize(
    ("other_model", "other_caller"), [(MODEL_B, Caller()), (MODEL_A, Caller(tenant="other"))]
)
async def test_a_full_queue_has_room_for_another_model_or_tenant(
    admission, other_model, other_caller
):
    await admission.reserve(MODEL_A, Caller(), 2000)
    with pytest.raises(UnavailableError, match="--max-num-queued-reqs"):
        await admission.reserve(MODEL_A, Caller(), 1)
    for _ in range(25):
        await admission.reserve(other_model, other_caller, 1)
    with pytest.raises(UnavailableError, match="--max-num-queued-reqs"):
        await admission.reserve(other_model, other_caller, 1)
