"""A request as the worker holds it: enough to hand it to a new core at any moment."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tailrace_engine.messages import AddRequest, CoreOutput, Sampling
from tailrace_engine.worker.metrics import Timeline
from tailrace_shared.errors import RequestError
from tailrace_shared.events import History, error_event
from tailrace_shared.v1.events_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    Event,
    Request,
)

FINISH_REASONS = {"stop": FINISH_REASON_STOP, "length": FINISH_REASON_LENGTH}
SCORES_IN_AN_EVENT = 1024


@dataclass(slots=True, eq=False)
class TrackedRequest:
    request: Request
    expiry: asyncio.TimerHandle
    history: History
    times: Timeline
    ticket: int | None = None  # its id in the core; a new one each time, so late output is known

    def command(self, ticket: int, adapters: Sequence[str], *, by_priority: bool) -> AddRequest:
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
            bad_words=tuple(tuple(word.ids) for word in s.bad_words),
            grammar=s.grammar,
            thinking=tuple(s.thinking),
            logprobs=s.logprobs if s.HasField("logprobs") else None,
            prompt_logprobs=s.prompt_logprobs if s.HasField("prompt_logprobs") else None,
            adapter=list(adapters).index(request.adapter) + 1 if request.adapter else 0,
        )
        return AddRequest(
            ticket,
            list(request.prompt),
            sampling,
            generated=list(self.history.tokens),
            priority=request.priority * by_priority,
            namespace=repr((request.tenant, request.adapter, request.cache_salt)),
            resumed=bool(self.history.tokens or self.history.deaths),
            tenant=request.tenant,
            is_job=request.is_job,
        )

    def record(self, output: CoreOutput) -> Iterator[Event]:
        if output.error:
            yield error_event(self.request.id, RequestError(output.error))
        for at in range(0, len(output.prompt_scores), SCORES_IN_AN_EVENT):
            scores = [each._asdict() for each in output.prompt_scores[at : at + SCORES_IN_AN_EVENT]]
            piece = {"start": output.num_scored + at, "scores": scores}
            yield Event(request_id=self.request.id, prompt_scores=piece)
        if not (output.tokens or output.finish):
            return
        start = len(self.history.tokens)
        event = Event(request_id=self.request.id, start=start)
        event.tokens.ids.extend(output.tokens)
        for each in output.scores:
            event.tokens.scores.add(**each._asdict())
        if not start:
            event.tokens.num_cached_tokens = output.num_cached_tokens
        if output.embedding:
            event.embedding.values.extend(output.embedding)
        if output.finish:
            event.finish = FINISH_REASONS[output.finish]
        self.history.extend(output.tokens)
        yield event
