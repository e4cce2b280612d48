"""The model's own multi-token prediction (MTP) head as the drafter."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from tailrace_engine.scheduler.plan import Guess, Place
from tailrace_engine.scheduler.request import Request


class RunnerWithHead(Protocol):
    def guess(self, places: Sequence[Place]) -> Sequence[Guess | None]: ...


class MtpDrafter:
    """The head keeps its keys and values in the request's own blocks, so this holds nothing."""

    def __init__(self, runner: RunnerWithHead) -> None:
        self._runner = runner

    def keep_only(self, requests: Collection[Request]) -> None:
        """There is nothing to forget."""

    def guess(self, drafts: Mapping[Request, list[int]]) -> Mapping[Request, Guess]:
        places = {}
        for request, draft in drafts.items():
            assert request.allocation
            # The head reads the hidden state before the last token, and that token.
            position = len(request.token_ids) + len(draft) - 2
            if position < request.allocation.blocks.num_slots:
                places[request] = Place(request.allocation.row, position)
        guesses = self._runner.guess(list(places.values()))
        return {request: guess for request, guess in zip(places, guesses, strict=True) if guess}
