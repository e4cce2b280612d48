"""Learns how often a guess is right, from the probability that the drafter gave it."""

from collections.abc import Sequence

from tailrace_engine.messages import Sampling
from tailrace_engine.scheduler.plan import Guess

NUM_BUCKETS = 10
PRIOR_WEIGHT = 2  # each bucket begins as if so many guesses had borne out their probability
# Old results fade with each step. So a drafter that was given up is tried again now and then.
KEPT_EACH_STEP = 0.995


class Tally:
    """Guesses at one kind of request, in buckets by their probability."""

    def __init__(self) -> None:
        self._num_judged = [0.0] * NUM_BUCKETS
        self._num_right = [0.0] * NUM_BUCKETS

    @property
    def mean_chance(self) -> float:
        """The chance of a guess that is not made yet."""
        return (sum(self._num_right) + PRIOR_WEIGHT) / (sum(self._num_judged) + PRIOR_WEIGHT)

    def chance(self, guess: Guess) -> float:
        """Return the chance that a guess is right, if all those before it are."""
        bucket = bucket_of(guess)
        num_right = self._num_right[bucket] + PRIOR_WEIGHT * guess.probability
        return num_right / (self._num_judged[bucket] + PRIOR_WEIGHT)

    def judge(self, guesses: Sequence[Guess], true_tokens: Sequence[int]) -> None:
        for guess, token in zip(guesses, true_tokens, strict=False):
            self._num_judged[bucket_of(guess)] += 1
            if guess.token != token:
                return
            self._num_right[bucket_of(guess)] += 1

    def fade(self) -> None:
        self._num_judged = [count * KEPT_EACH_STEP for count in self._num_judged]
        self._num_right = [count * KEPT_EACH_STEP for count in self._num_right]


class Acceptance:
    """Sampled tokens are harder to guess than greedy ones, so the two are counted apart."""

    def __init__(self) -> None:
        self._greedy = Tally()
        self._sampled = Tally()

    def of(self, sampling: Sampling) -> Tally:
        return self._sampled if sampling.temperature else self._greedy

    def fade(self) -> None:
        self._greedy.fade()
        self._sampled.fade()


def bucket_of(guess: Guess) -> int:
    return min(NUM_BUCKETS - 1, int(guess.probability * NUM_BUCKETS))
