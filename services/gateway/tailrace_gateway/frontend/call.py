"""One API call, checked and ready for the bus."""

from dataclasses import dataclass
from typing import Literal

from tailrace_gateway.frontend.catalog import Model
from tailrace_gateway.frontend.output.detokenizer import DetokenizeOptions
from tailrace_shared.v1.events_pb2 import Request


@dataclass(frozen=True)
class Caller:
    """Who asks, and through which door."""

    door: Literal["http", "grpc", "kafka", "local"] = "local"
    tenant: str = ""
    traceparent: str | None = None
    tracestate: str | None = None
    is_job: bool = False
    is_capped: bool = False  # it shares the gateway with other tenants
    seconds_left: float | None = None


@dataclass(frozen=True)
class ResponseOptions:
    """What a door needs to write the answer, beside the deltas."""

    request_id: str
    created: int
    model_name: str
    is_chat: bool
    with_token_ids: bool
    final_usage: bool
    running_usage: bool
    with_logprobs: bool = False
    with_prompt_logprobs: bool = False
    echoes: tuple[str, ...] = ()  # each prompt's text, if it opens the answer
    embedding_format: str | None = None


@dataclass(frozen=True)
class Call:
    """One API call. Choice i is requests[i], a sample of prompts[i // n]."""

    model: Model
    prompts: list[list[int]]
    requests: list[Request]
    decoding: DetokenizeOptions
    presentation: ResponseOptions
    timeout: float

    @property
    def resumable(self) -> bool:
        return bool(self.requests[0].context)

    @property
    def n(self) -> int:
        return len(self.requests) // len(self.prompts)
