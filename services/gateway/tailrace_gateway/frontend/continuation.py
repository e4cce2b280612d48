"""Keeps a call going when the bus loses it, with new requests that continue from its tokens."""

import asyncio
import os
from collections.abc import Callable, Sequence
from http import HTTPStatus

from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.stream import Stream
from tailrace_shared.bus.interface import GatewayBus
from tailrace_shared.errors import RequestError
from tailrace_shared.events import (
    ID_BYTES,
    Fold,
    expired,
    now_ms,
    version_of,
)
from tailrace_shared.v1.events_pb2 import Request

RESEND_PAUSES = [0.1, 0.2, 0.5] + [1.0] * 30  # the seconds to wait before each attempt


class LiveStream(Stream):
    """A call that this gateway submitted. The bus passes its events to `receive`.

    It sends continuations of its open choices in two cases: the bus lost their records while a
    client was still reading, or the call is a job and its time ran out. Only a job's
    continuations get a new deadline.
    """

    def __init__(self, bus: GatewayBus, call: Call, on_end: Callable[[Stream], None]) -> None:
        super().__init__(bus, call, on_end)
        self._is_job = call.requests[0].is_job
        self._submitted: Sequence[Request] = call.requests  # that the bus must be told to release
        self._resending: asyncio.Task[None] | None = None
        self._expiry = self._start_timer()

    def _fail(self, error: RequestError) -> None:
        was_lost = error.status == HTTPStatus.GONE and self.has_reader
        is_late_job = error.status == HTTPStatus.GATEWAY_TIMEOUT and self._is_job
        if not (was_lost or is_late_job):
            self.close(error)
            return
        if self._resending:
            self._resending.cancel()
        if self._is_job:
            self._expiry.cancel()
        self._resumable = False  # The stream id does not lead to the new requests.
        self._withdraw(error)
        self._resending = asyncio.create_task(self._resend(error))

    def _detach(self) -> None:
        self._expiry.cancel()
        if self._resending:
            self._resending.cancel()
        self._release()

    def _start_timer(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self.call.timeout, self._fail, expired())

    def _withdraw(self, error: RequestError) -> None:
        """Cancel the requests that are on the bus, but keep their choices open."""
        if self._submitted:
            for choice in self._open_choices.values():
                self._bus.cancel(choice.request, error.message)
        self._release()

    def _release(self) -> None:
        if self._submitted:
            self._bus.release(self._submitted)
        self._submitted = ()

    async def _resend(self, error: RequestError) -> None:
        """Keep trying while the bus is unavailable. If it never works, end with the last error."""
        for pause in RESEND_PAUSES:
            await asyncio.sleep(pause)
            try:
                await self._submit_continuations()
            except RequestError as refusal:
                error = refusal
                self._withdraw(error)
                if error.status != HTTPStatus.SERVICE_UNAVAILABLE:
                    break
            else:
                if self._is_job:
                    self._expiry = self._start_timer()
                return
        self.close(error)

    async def _submit_continuations(self) -> None:
        self._bus.engines(self.call.model.key)  # It raises UnavailableError if there are none.
        if self._is_job:
            deadline_ms = now_ms() + round(self.call.timeout * 1000)
        else:
            deadline_ms = self.call.requests[0].deadline_ms
        choices = list(self._open_choices.values())
        for choice in choices:
            choice.request = continuation(
                choice.request, choice.token_ids, self._fingerprint, deadline_ms
            )
            choice.fold = Fold(count=len(choice.token_ids))
        self._open_choices = {choice.request.id: choice for choice in choices}
        self._submitted = [choice.request for choice in choices]
        await self._bus.submit(self.call.model.key, self._submitted, self.receive)


def continuation(
    earlier: Request, token_ids: Sequence[int], fingerprint: str, deadline_ms: int
) -> Request:
    """A request that goes on after the tokens that `earlier` generated, with the same weights.

    It has a new id, so whatever an engine still writes for the earlier one is ignored.
    """
    request = Request()
    request.CopyFrom(earlier)
    request.id = os.urandom(ID_BYTES)
    request.generated[:] = token_ids
    request.version = version_of(request)
    request.fingerprint = fingerprint
    request.deadline_ms = deadline_ms
    request.ClearField("context")
    request.ClearField("reply")
    return request
