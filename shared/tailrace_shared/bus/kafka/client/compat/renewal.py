"""Logs in again on an open connection, before the broker ends its SASL session (KIP-368).

aiokafka never does, so a broker would cut each connection, in mid-request, when its token expired.
"""

import asyncio
import math
import time
from collections.abc import Awaitable
from typing import Any

from aiokafka import conn, errors
from aiokafka.protocol.admin import SaslAuthenticateRequest, SaslHandShakeRequest

RENEW_AT = 0.8  # of a session's lifetime; later than a token is refreshed
MIN_SESSION_SECONDS = 1.1  # Brokers refuse a second renewal within a second.


class RenewingConnection(conn.AIOKafkaConnection):  # type: ignore[misc]
    _renew_at = math.inf
    _renewal: asyncio.Task[None] | None = None

    def send(self, request: Any, expect_response: bool = True) -> Any:
        if isinstance(request, SaslAuthenticateRequest):
            return self._note_lifetime(super().send(request))
        if isinstance(request, SaslHandShakeRequest) or time.time() < self._renew_at:
            return super().send(request, expect_response)
        return self._send_after_renewal(request, expect_response)

    async def _note_lifetime(self, sent: Awaitable[Any]) -> Any:
        response = await sent
        seconds = getattr(response, "session_lifetime_ms", 0) / 1000
        if seconds:
            self._renew_at = time.time() + max(RENEW_AT * seconds, MIN_SESSION_SECONDS)
        return response

    async def _send_after_renewal(self, request: Any, expect_response: bool) -> Any:
        """No other request may come between the steps of a login, so all wait for it."""
        if not self._renewal or self._renewal.done():
            self._renewal = asyncio.create_task(self._renew())
        await asyncio.shield(self._renewal)
        return await super().send(request, expect_response)

    async def _renew(self) -> None:
        try:
            await self._do_sasl_handshake()
        except (errors.KafkaError, OSError):
            self.close()  # The requests then fail as on any broken connection.


conn.AIOKafkaConnection = RenewingConnection
