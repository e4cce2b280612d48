"""What the Frontend is asked to do, in the same terms whichever API asks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tailrace_gateway.frontend.images.parts import NO_IMAGES, PromptImages
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.input.options import Options, PoolingOptions, Prompt


@dataclass(frozen=True)
class Caller:
    """Who sent a request, and how it arrived."""

    # "local" is the LLM class or a batch file. Metrics, logs and traces call this field `door`.
    transport: Literal["http", "grpc", "kafka", "local"] = "local"
    tenant: str = ""
    traceparent: str | None = None
    tracestate: str | None = None
    is_job: bool = False  # It can wait, so it yields to interactive requests.
    shares_gateway: bool = False  # There are other tenants, so the limits for each one apply.
    seconds_left: float | None = None  # until the client's own deadline
    # These three are for the log.
    route: str | None = None
    key_name: str | None = None
    public_id: bytes = (
        b""  # It begins the id of the call's first request, so it suits one call only.
    )


@dataclass(frozen=True)
class WriterSpec:
    """Which API writes the response, and with what options.

    The Frontend reads neither field. It stores both with a resumable call, so that any gateway
    can make the same ResponseWriter again. The options must therefore be plain JSON values.
    """

    name: str
    options: dict[str, Any] = field(default_factory=dict)


class Pair(NamedTuple):
    query: str
    document: str


@dataclass(frozen=True, kw_only=True)
class FrontendRequest:
    """What each API's parser makes of its own wire format."""

    # One conversation, or one or more prompts. It is empty if there are `pairs` to score.
    inputs: Chat | Sequence[Prompt] = ()
    pairs: Sequence[Pair] = ()
    prompt_images: PromptImages = NO_IMAGES  # of a lone prompt; a conversation holds its own
    options: Options
    writer: WriterSpec
    task: Literal["generate", "embed", "classify", "score"] = "generate"
    pooling: PoolingOptions = field(default_factory=PoolingOptions)
    # With no max_tokens, a prompt gets a short completion. If this is set, its answer may fill
    # the context instead, as a conversation's always may.
    may_fill_context: bool = False
    clamps_max_tokens: bool = False  # Too large a max_tokens is cut to fit, and is not refused.
    # It can be read again as a resumable call can, but it still ends when its client leaves.
    is_stored: bool = False

    @property
    def chat(self) -> Chat | None:
        return self.inputs if isinstance(self.inputs, Chat) else None

    @property
    def images(self) -> PromptImages:
        return self.inputs.images if isinstance(self.inputs, Chat) else self.prompt_images

    @property
    def num_prompts(self) -> int:
        return 1 if isinstance(self.inputs, Chat) else len(self.inputs) + len(self.pairs)
