"""How long a pass of a model takes, as measured at start-up."""

import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from tailrace_engine.messages import Sampling
from tailrace_engine.scheduler.plan import Chunk, NewRequest, Runner, StepPlan

SIZES = 1, 2, 4, 6, 8, 16
REPEATS = 2


@dataclass(frozen=True)
class Costs:
    sizes: list[int]  # at least two, in ascending order
    seconds: list[float]

    @classmethod
    def measure(cls, time_pass: Callable[[int], float], max_tokens: int) -> "Costs":
        sizes = [size for size in SIZES if size <= max_tokens]
        rounds = [[time_pass(size) for size in sizes] for _ in range(REPEATS)]
        quickest = [min(each) for each in zip(*rounds, strict=True)]
        # Noise only adds time, so a pass is taken to be no slower than any larger one.
        seconds = list(accumulate(reversed(quickest), min))[::-1]
        return cls([0, *sizes], [seconds[0], *seconds])

    def of(self, num_tokens: int) -> float:
        """Return the seconds for a pass, on a line through the two nearest measurements."""
        upper = min(max(1, bisect_left(self.sizes, num_tokens)), len(self.sizes) - 1)
        lower = upper - 1
        share = (num_tokens - self.sizes[lower]) / (self.sizes[upper] - self.sizes[lower])
        return self.seconds[lower] + share * (self.seconds[upper] - self.seconds[lower])


def time_step(runner: Runner[Any], num_tokens: int) -> float:
    """Its request holds no blocks, so it writes to block 0. Nothing may be cached yet."""
    token_ids = list(range(num_tokens))  # they differ, so that they go to different experts
    plan = StepPlan(
        new_requests=[NewRequest(0, token_ids, num_tokens, Sampling(max_tokens=1))],
        chunks=[Chunk(0, 0, num_tokens, num_logits=num_tokens)],
    )
    began = time.perf_counter()
    runner.sample(plan, runner.forward(plan), {})()
    return time.perf_counter() - began
