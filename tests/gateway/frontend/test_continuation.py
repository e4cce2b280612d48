"""A call goes on from its tokens when the bus loses it, or when it is a job whose time ran out."""

import pytest

from tailrace_gateway.frontend import continuation
from tailrace_gateway.frontend.request import Caller
from tailrace_shared.errors import RequestError
from tailrace_shared.events import error_event
from tests.support.frontends import SilentBus, make_frontend, openai_request, token_event
from tests.support.streams import until


@pytest.fixture
def interrupt(model, monkeypatch):
    """Open a call, give it the token 9, and then end its request with an error."""
    monkeypatch.setattr(continuation, "RESEND_PAUSES", [0.005] * 3)

    async def interrupt(bus, *, status, is_job):
        frontend = make_frontend(model, bus)
        stream = await frontend.open(openai_request(prompt="a"), Caller(is_job=is_job))
        [request] = bus.submitted
        stream.receive(token_event(request, start=0, token_id=9))
        stream.receive(error_event(request.id, RequestError("it broke", status=status)))
        return stream

    return interrupt


@pytest.mark.parametrize(("status", "is_job"), [(410, False), (410, True), (504, True)])
async def test_a_new_request_goes_on_and_only_a_job_gets_more_time(interrupt, status, is_job):
    bus = SilentBus()
    stream = await interrupt(bus, status=status, is_job=is_job)
    await until(lambda: len(bus.submitted) == 2, 5)
    old, new = bus.submitted
    assert bus.cancelled == [old]
    assert new.generated == [9]
    assert (new.deadline_ms > old.deadline_ms) == is_job
    stream.receive(token_event(old, start=1, token_id=7))
    stream.receive(token_event(new, start=1, token_id=8, is_last=True))
    [choice] = await stream.collect()
    assert choice.token_ids == [9, 8]


@pytest.mark.parametrize(("status", "is_job"), [(504, False), (500, True)])
async def test_any_other_error_ends_the_call(interrupt, status, is_job):
    bus = SilentBus()
    stream = await interrupt(bus, status=status, is_job=is_job)
    with pytest.raises(RequestError, match="it broke"):
        await stream.collect()
    assert len(bus.submitted) == 1
