"""The pieces that an answer is made of."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tailrace_shared.v1.events_pb2 import Score, Tokens


@dataclass(frozen=True, slots=True)
class ToolCall:
    """Or more of one: only a call's first piece has its id and name."""

    index: int
    arguments: str
    id: str = ""
    name: str = ""


@dataclass(slots=True)
class Delta:
    """What one choice gained. A whole answer is its deltas joined."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    stop_reason: str | int | None = None  # the stop string or token; None for the model's own EOS
    num_cached_tokens: int = 0
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    scores: list[Score] = field(default_factory=list)  # of token_ids, if they were asked for
    prompt_scores: Sequence[Score] = ()  # in the first delta; from the prompt's second token
    embedding: Sequence[float] = ()

    def add_call(self, call: ToolCall) -> None:
        if self.tool_calls and (last := self.tool_calls[-1]).index == call.index:
            joined = replace(last, arguments=last.arguments + call.arguments)
            self.tool_calls = (*self.tool_calls[:-1], joined)
        else:
            self.tool_calls += (call,)

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.token_ids += later.token_ids
        self.scores += later.scores
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason
        self.num_cached_tokens += later.num_cached_tokens
        self.prompt_scores = self.prompt_scores or later.prompt_scores
        self.embedding = later.embedding
        for call in later.tool_calls:
            self.add_call(call)


class Wholes:
    """Joins each choice's deltas."""

    def __init__(self, count: int) -> None:
        self.choices = [Delta(index) for index in range(count)]
        self._scores = Tokens().scores

    def add(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            if delta.scores:
                # A score keeps its whole event in memory, many times its size. A copy does not.
                self._scores.extend(delta.scores)
                delta = replace(delta, scores=self._scores[-len(delta.scores) :])
            self.choices[delta.index].extend(delta)
