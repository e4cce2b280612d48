"""The pieces that an answer is made of."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tailrace_shared.v1.events_pb2 import Score


@dataclass(frozen=True, slots=True)
class Reasoning:
    """Text that the model wrote as a thought, and not as its answer."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A tool call, or a later piece of its arguments. Only the first piece has the id and name."""

    index: int  # among the choice's calls
    arguments: str
    id: str = ""
    name: str = ""


# The answer's own text is a bare string: nearly every token makes one, so it has no wrapper.
Part = str | Reasoning | ToolCall


def text_of(part: Part) -> str:
    if isinstance(part, str):
        return part
    return part.text if isinstance(part, Reasoning) else part.arguments


def continues(earlier: Part | None, part: Part) -> bool:
    """Whether both belong to the same text, thought or call."""
    if isinstance(earlier, ToolCall) and isinstance(part, ToolCall):
        return earlier.index == part.index
    return type(earlier) is type(part)


@dataclass(slots=True)
class Delta:
    """What one choice has gained. A whole answer is its deltas joined with `extend`.

    `parts` are in the order that the model wrote them. No text or reasoning part is empty, and
    neighbours that continue each other are joined. So a whole answer's parts do not depend on
    how its tokens were grouped into deltas.
    """

    index: int  # of the choice
    parts: list[Part] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)  # one for each token, if they were asked for
    # Only AsyncLLM reports "abort". To every other API, a cancel is an error.
    finish_reason: Literal["stop", "length", "tool_calls", "abort"] | None = None
    stop_reason: str | int | None = None  # the stop string or token; None for the model's own EOS
    num_cached_tokens: int = 0
    queue_seconds: float = field(default=0, compare=False)  # in the first delta only
    num_reasoning_tokens: int = 0  # how many of `token_ids` belong to a thought
    prompt_scores: Sequence[Score] = ()  # in the first delta only; the first prompt token has none
    embedding: Sequence[float] = ()

    def by_kind(self) -> tuple[str, str, list[ToolCall]]:
        """The text, the reasoning and the tool calls, for an API that does not keep their order."""
        text = ""
        reasoning = ""
        tool_calls = []
        for part in self.parts:
            if isinstance(part, str):
                text += part
            elif isinstance(part, Reasoning):
                reasoning += part.text
            else:
                tool_calls.append(part)
        return text, reasoning, tool_calls

    def add(self, part: Part) -> None:
        """Append a part, or join it to the last one if it continues it."""
        last = self.parts[-1] if self.parts else None
        if isinstance(part, str) and isinstance(last, str):
            self.parts[-1] = last + part
        elif isinstance(part, Reasoning) and isinstance(last, Reasoning):
            self.parts[-1] = Reasoning(last.text + part.text)
        elif isinstance(part, ToolCall) and isinstance(last, ToolCall) and part.index == last.index:
            self.parts[-1] = replace(last, arguments=last.arguments + part.arguments)
        else:
            self.parts.append(part)

    def extend(self, later: "Delta") -> None:
        """Add the same choice's next delta, which is left as it is."""
        for part in later.parts:
            self.add(part)
        self.token_ids += later.token_ids
        self.scores += later.scores
        self.finish_reason = later.finish_reason
        self.stop_reason = later.stop_reason
        self.num_cached_tokens += later.num_cached_tokens
        self.queue_seconds += later.queue_seconds
        self.num_reasoning_tokens += later.num_reasoning_tokens
        self.prompt_scores = self.prompt_scores or later.prompt_scores
        self.embedding = later.embedding
