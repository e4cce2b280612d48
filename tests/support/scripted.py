"""Real gateways in the test's own process, in front of an engine that says what it is told to."""

import asyncio

import httpx2
from prometheus_client import CollectorRegistry

from tailrace_gateway.access import Access
from tailrace_gateway.apis.registry import APIS
from tailrace_gateway.frontend.limits.budget import MemoryBudget
from tailrace_gateway.http.app import Routes
from tailrace_gateway.http.base import Readiness, base_app
from tailrace_gateway.settings import AccessSettings
from tailrace_shared.bus.memory import MemoryBus
from tailrace_shared.events import error_event
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.v1 import events_pb2 as pb
from tests.support.checkpoints import EOS
from tests.support.families import VOCAB
from tests.support.frontends import make_frontend, token_event

CONTEXT = 1000
NUM_CACHED_TOKENS = 3


class ScriptedEngine:
    """Answers every request with the same tokens, one in each event."""

    def __init__(self, model):
        self.card = pb.ModelCard(key=model.key, max_model_len=CONTEXT, vocab_size=VOCAB)
        self.load = pb.Load()
        self.bus = MemoryBus(LifetimeSettings())
        self.token_ids = [EOS]
        self.error = None  # If it is set, it takes the place of the last token.
        self.requests = []
        self._model = model

    @property
    def last_prompt(self):
        return self._model.tokenizer.decode(self.requests[-1].prompt)

    async def will_say(self, text, *, is_cut_short=False):
        [token_ids] = await self._model.tokenizer.encode([text], add_special_tokens=False)
        self.token_ids = token_ids if is_cut_short else [*token_ids, EOS]

    def start(self, request, history):
        self.requests.append(request)
        events = [
            token_event(request, start=start, token_id=token_id)
            for start, token_id in enumerate(self.token_ids[: request.sampling.max_tokens])
        ]
        events[0].tokens.num_cached_tokens = NUM_CACHED_TOKENS
        events[-1].finish = pb.FINISH_REASON_LENGTH
        if self.error:
            events[-1] = error_event(request.id, self.error)
        asyncio.get_running_loop().call_soon(self.bus.emit, events)

    def cancel(self, request_id):
        pass

    def new_frontend(self):
        return make_frontend(self._model, self.bus)

    def new_gateway(self, apis=APIS, keys=()):
        """Return a client of a new gateway. Gateways share nothing but the bus."""
        access = Access(AccessSettings(api_key=keys))
        app = base_app(
            access,
            CollectorRegistry(),
            check_readiness=lambda: Readiness(True, {}),
            is_alive=lambda: True,
        )
        app.include_router(Routes(self.new_frontend(), access, MemoryBudget(1 << 30), apis).router)
        return httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://test")


def events_of(response):
    """Each server-sent event, as a dict of its fields."""
    assert response.status_code == 200, response.text
    *events, rest = response.text.split("\n\n")
    assert rest == ""
    return [dict(line.split(": ", 1) for line in event.split("\n")) for event in events]
