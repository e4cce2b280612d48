"""What an engine knows of the model's other engines, and how it passes a request to one."""

import asyncio
import contextlib
from collections.abc import Callable

from tailrace_shared.bus.kafka.client import reader
from tailrace_shared.bus.kafka.client.connection import RETRY_SECONDS, TRANSIENT
from tailrace_shared.bus.kafka.client.timeout import loop_timeout
from tailrace_shared.bus.kafka.client.writer import Writer
from tailrace_shared.bus.kafka.records import Record, RefusedError
from tailrace_shared.bus.kafka.routing import Router
from tailrace_shared.v1.events_pb2 import Control, Request

SEND_TIMEOUT_SECONDS = 5


class KafkaPeers:
    """Implements `failover.Peers`, from the heartbeats on the control topic."""

    def __init__(
        self, *, engine_id: str, model_key: str, writer: Writer, handover_timeout: float
    ) -> None:
        self.handovers = 0
        self._engine_id = engine_id
        self._model_key = model_key
        self._writer = writer
        self._handover_timeout = handover_timeout
        self._router = Router()

    def on_heartbeat(self, record: Record) -> None:
        for message in reader.messages(Control, record):
            if message.engine.engine_id == self._engine_id:
                self._router.heartbeats += 1
            elif message.engine.card.key == self._model_key:
                self._router.update(message.engine)

    def all_have(self, feature: str) -> bool:
        """Whether every other live engine of the model lists this feature in its model card."""
        return all(feature in engine.status.card.features for engine in self._router.live())

    def has_healthy_for(self, request: Request) -> bool:
        if not self._router.all_read_copies(self._model_key):
            return False
        return self._router.has_healthy_engine_for(self._model_key, request)

    async def hand_over(self, topic: str, request: Request, is_wanted: Callable[[], bool]) -> bool:
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + self._handover_timeout
        while is_wanted():
            partition = self._router.choose_partition(self._model_key, [request])
            if partition is not None:
                with contextlib.suppress(*TRANSIENT, RefusedError):
                    async with loop_timeout(SEND_TIMEOUT_SECONDS):
                        value = request.SerializeToString()
                        stored = await self._writer.enqueue(topic, partition, value)
                        await stored
                    self.handovers += 1
                    return True
            if loop.time() >= give_up_at:
                break
            await asyncio.sleep(RETRY_SECONDS)
        return False
