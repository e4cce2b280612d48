"""A request as the worker holds it: enough to hand it to a new core at any moment."""

import asyncio
from dataclasses import dataclass, field

from tailrace_engine.messages import Add, Output, Sampling
from tailrace_shared.v1.events_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    Event,
    Request,
)

FINISH_REASONS = {"stop": FINISH_REASON_STOP, "length": FINISH_REASON_LENGTH}


@dataclass(slots=True, eq=False)
class Job:
    request: Request
    expiry: asyncio.TimerHandle
    tokens: list[int] = field(default_factory=list)
    ticket: int | None = None  # its id in the core; a new one each time, so late output is known

    def command(self, ticket: int, priority: int) -> Add:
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
        prompt, generated = list(request.prompt), list(self.tokens)
        return Add(ticket, prompt, sampling, generated, priority, request.cache_salt)

    def record(self, output: Output) -> Event:
        event = Event(request_id=self.request.id, start=len(self.tokens))
        event.tokens.ids.extend(output.tokens)
        if not self.tokens:
            event.tokens.num_cached_tokens = output.num_cached_tokens
        if output.finish:
            event.finish = FINISH_REASONS[output.finish]
        self.tokens += output.tokens
        return event
