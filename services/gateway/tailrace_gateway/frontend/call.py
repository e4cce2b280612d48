"""A request to the Frontend, once it has been checked and is ready for the bus."""

from collections.abc import Sequence
from dataclasses import dataclass

from tailrace_gateway.frontend.catalog import Model
from tailrace_gateway.frontend.output.detokenizer import DetokenizeOptions
from tailrace_gateway.frontend.request import WriterSpec
from tailrace_shared.v1.events_pb2 import Request


@dataclass(frozen=True, kw_only=True)
class ResponseOptions:
    """What every ResponseWriter may need, besides the deltas.

    It is stored with a resumable call, so never rename a field, and give a new one a default.
    """

    request_id: str
    created: int  # Unix time
    model_name: str  # as the caller spelt it
    is_chat: bool  # The input was a conversation.
    with_token_ids: bool
    with_logprobs: bool = False
    with_prompt_logprobs: bool = False
    echoes: tuple[str, ...] = ()  # each prompt's text, if its answers are to begin with it


@dataclass(frozen=True, kw_only=True)
class Call:
    """One API call, which has a request on the bus for each choice.

    Choice i is requests[i], and is one of the n samples of prompts[i // n].
    """

    model: Model
    prompts: list[list[int]]
    requests: list[Request]
    detokenize_options: DetokenizeOptions
    response_options: ResponseOptions
    writer: WriterSpec
    timeout: float  # in seconds
    labels: Sequence[str] = ()  # a classifier's
    # If an embedding model is to score pairs: for each pair, the choices of its two texts.
    compared: Sequence[tuple[int, int]] = ()
    resumable: bool = False  # It runs on without a reader, and all readers get the same deltas.
    stream_id: str | None = None  # A resumable or a stored call has one, once it has been sent.

    @property
    def n(self) -> int:
        return len(self.requests) // len(self.prompts)

    @property
    def num_prompt_tokens(self) -> int:
        """Each prompt counts once, however many samples it has."""
        return sum(map(len, self.prompts))
