"""Grows drafts a token at a time, for as long as that is expected to give more tokens a second.

Drafts are therefore long in easy text, short in hard text, and absent when the batch is so large
that verifying a token costs as much as computing it.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from tailrace_engine.scheduler.plan import Guess
from tailrace_engine.scheduler.request import Request
from tailrace_engine.speculation.acceptance import Acceptance, Tally
from tailrace_engine.speculation.costs import Costs
from tailrace_engine.speculative_config import SpeculativeConfig


class Drafter(Protocol):
    """A network that guesses tokens: a draft model, or the model's own multi-token head."""

    def keep_only(self, requests: Collection[Request]) -> None:
        """Forget every other request."""

    def guess(self, drafts: Mapping[Request, list[int]]) -> Mapping[Request, Guess]:
        """Guess the token after each draft, in one pass. It may leave requests out.

        A step's first call has empty drafts, and each later one extends them by their guesses.
        """


@dataclass(slots=True)
class Draft:
    start: int
    limit: int
    tally: Tally
    tokens: list[int] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)  # including one that was not worth verifying
    chance: float = 1.0  # that all of `tokens` are right


@dataclass(slots=True)
class Forecast:
    """What the next step is expected to give and to cost, with the drafts so far."""

    costs: Costs
    num_tokens: int  # that the model computes
    num_outputs: float
    draft_seconds: float = 0.0

    def gains_from(self, num_outputs: float, num_tokens: int, draft_seconds: float = 0) -> bool:
        """Whether adding these would raise the outputs per second."""
        before = self.draft_seconds + self.costs.of(self.num_tokens)
        after = self.draft_seconds + draft_seconds + self.costs.of(self.num_tokens + num_tokens)
        return (self.num_outputs + num_outputs) / after > self.num_outputs / before


class AdaptiveProposer:
    def __init__(
        self, config: SpeculativeConfig, drafter: Drafter, step_costs: Costs, guess_costs: Costs
    ) -> None:
        self.config = config
        self._drafter = drafter
        self._step_costs = step_costs
        self._guess_costs = guess_costs
        self._acceptance = Acceptance()
        self._drafts: dict[Request, Draft] = {}  # of the previous step, until they are judged

    def propose(self, limits: Mapping[Request, int]) -> Mapping[Request, list[int]]:
        self._acceptance.fade()
        for request, draft in self._drafts.items():
            draft.tally.judge(draft.guesses, request.token_ids[draft.start :])
        self._drafter.keep_only(limits)
        self._drafts = {
            request: Draft(len(request.token_ids), limit, self._acceptance.of(request.sampling))
            for request, limit in limits.items()
            if limit
        }
        num_tokens = sum(request.num_uncomputed_tokens for request in limits)
        forecast = Forecast(self._step_costs, num_tokens, num_outputs=len(limits))
        growing = self._drafts
        while growing and self._is_worth_a_pass(growing.values(), forecast):
            growing = self._grow(growing, forecast)
        return {request: draft.tokens for request, draft in self._drafts.items()}

    def _is_worth_a_pass(self, drafts: Collection[Draft], forecast: Forecast) -> bool:
        gain = sum(draft.chance * draft.tally.mean_chance for draft in drafts)
        seconds = self._guess_costs.of(len(drafts))
        return not self.config.adaptive or forecast.gains_from(gain, len(drafts), seconds)

    def _grow(self, drafts: dict[Request, Draft], forecast: Forecast) -> dict[Request, Draft]:
        """Add a guess to each draft, and return those that may grow further."""
        guesses = self._drafter.guess({request: draft.tokens for request, draft in drafts.items()})
        forecast.draft_seconds += self._guess_costs.of(len(drafts))
        growing = {}
        for request, guess in guesses.items():
            draft = drafts[request]
            draft.guesses.append(guess)
            chance = draft.chance * draft.tally.chance(guess)
            if guess.token in request.sampling.stop_token_ids:
                continue  # nothing is sampled after it
            if self.config.adaptive and not forecast.gains_from(chance, 1):
                continue
            draft.tokens.append(guess.token)
            draft.chance = chance
            forecast.num_tokens += 1
            forecast.num_outputs += chance
            if len(draft.tokens) < draft.limit:
                growing[request] = draft
        return growing
