"""N-gram speculation: if the last few tokens came before, guess that the same ones follow."""

import json
from dataclasses import dataclass, fields

from tailrace_shared.errors import StartupError

MAX_SKIPPED_STEPS = 16


@dataclass(frozen=True)
class SpeculativeConfig:
    num_speculative_tokens: int = 5
    prompt_lookup_max: int = 4
    prompt_lookup_min: int = 2
    disable_by_batch_size: int = 8

    @classmethod
    def parse(cls, text: str) -> "SpeculativeConfig":
        try:
            options = dict(json.loads(text))
        except (TypeError, ValueError):
            raise StartupError('--speculative-config takes JSON, as {"method": "ngram"}') from None
        method = options.pop("method", None) or options.pop("model", None)
        if method != "ngram":
            raise StartupError(f"--speculative-config: the method must be 'ngram', not {method!r}")
        known = {each.name for each in fields(cls)}
        for name, value in options.items():
            if name not in known:
                raise StartupError(f"--speculative-config: {name} is not supported")
            if type(value) is not int or value < 1:
                raise StartupError(f"--speculative-config: {name} must be a whole number from 1")
        return cls(**options)


class NgramProposer:
    """Proposes one request's draft tokens, and does so less often while they are rejected."""

    def __init__(self, config: SpeculativeConfig) -> None:
        self._config = config
        self._text = ""  # a character for each token, so that searching runs at the speed of C
        self._misses_in_a_row = 0
        self._steps_to_skip = 0

    def propose(self, token_ids: list[int], *, max_tokens: int, batch_size: int) -> list[int]:
        """Guess what follows `token_ids`, which must extend those of the previous call."""
        config = self._config
        if max_tokens < 1 or batch_size > config.disable_by_batch_size:
            return []
        if self._steps_to_skip:
            self._steps_to_skip -= 1
            return []
        self._text += "".join(map(chr, token_ids[len(self._text) :]))
        count = min(max_tokens, config.num_speculative_tokens)
        shortest = min(config.prompt_lookup_min, config.prompt_lookup_max)
        for size in range(config.prompt_lookup_max, shortest - 1, -1):
            found = self._text.rfind(self._text[-size:], 0, -1)
            if found >= 0:
                following = token_ids[found + size : found + size + count]
                # A match close to the end means that the text loops, so repeat what follows it.
                return (following * count)[:count]
        return []

    def observe(self, num_accepted: int) -> None:
        """From the second miss in a row, skip 1 step, then 2, then 4, and so on."""
        self._misses_in_a_row = 0 if num_accepted else self._misses_in_a_row + 1
        self._steps_to_skip = min(MAX_SKIPPED_STEPS, 2**self._misses_in_a_row // 4)


def count_accepted(draft: list[int], sampled: list[int], stop_token_ids: frozenset[int]) -> int:
    """Return how many leading draft tokens the model sampled itself.

    The token that was sampled after those is right as well, because all its inputs were. Sampling
    noise depends only on the position, so speculation changes no token.
    """
    for index, token in enumerate(draft):
        if token != sampled[index] or token in stop_token_ids:
            return index
    return len(draft)
