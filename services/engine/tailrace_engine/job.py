"""A request as the worker holds it: enough to hand it to a new core at any moment."""

import asyncio
from dataclasses import dataclass

from tailrace_engine.messages import Add, Output, Sampling
from tailrace_shared.events import History
from tailrace_shared.v1.events_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    Event,
    Request,
)

FINISH_REASONS = {"stop": FINISH_REASON_STOP, "length": FINISH_REASON_LENGTH}
BEHIND_EVERY_PRIORITY = 2**64


@dataclass(slots=True, eq=False)
class Job:
    request: Request
    expiry: asyncio.TimerHandle
    history: History
    ticket: int | None = None  # its id in the core; a new one each time, so late output is known

    def command(self, ticket: int, *, by_priority: bool) -> Add:
        request, s = self.request, self.request.sampling
        sampling = Sampling(
            max_tokens=s.max_tokens,
            min_tokens=s.min_tokens,
            temperature=s.temperature,
            top_p=s.top_p,
            min_p=s.min_p,
            top_k=s.top_k,
            seed=s.seed,
            presence_penalty=s.presence_penalty,
            frequency_penalty=s.frequency_penalty,
            repetition_penalty=s.repetition_penalty,
            logit_bias=dict(s.logit_bias),
            stop_token_ids=frozenset(s.stop_token_ids),
            allowed_token_ids=tuple(s.allowed_token_ids),
        )
        priority = request.priority * by_priority + BEHIND_EVERY_PRIORITY * request.is_job
        generated = list(self.history.tokens)
        resumed = bool(generated or self.history.deaths)
        return Add(
            ticket, list(request.prompt), sampling, generated, priority, request.cache_salt, resumed
        )

    def record(self, output: Output) -> Event:
        start = len(self.history.tokens)
        event = Event(request_id=self.request.id, start=start)
        event.tokens.ids.extend(output.tokens)
        if not start:
            event.tokens.num_cached_tokens = output.num_cached_tokens
        if output.finish:
            event.finish = FINISH_REASONS[output.finish]
        self.history.extend(output.tokens)
        return event
