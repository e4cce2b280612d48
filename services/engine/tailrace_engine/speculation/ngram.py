"""N-gram speculation: if the last few tokens came before, guess that the same ones follow."""

from collections.abc import Mapping

from tailrace_engine.scheduler.request import Request
from tailrace_engine.speculative_config import SpeculativeConfig

MAX_SKIPPED_STEPS = 16


class NgramProposer:
    def __init__(self, config: SpeculativeConfig) -> None:
        self.config = config
        self._lookups: dict[Request, NgramLookup] = {}

    def propose(self, limits: Mapping[Request, int]) -> Mapping[Request, list[int]]:
        self._lookups = {
            request: self._lookups.get(request) or NgramLookup(self.config, request.token_ids)
            for request in limits
        }
        return {
            request: self._lookups[request].propose(limit)
            for request, limit in limits.items()
            if limit
        }


class NgramLookup:
    """Proposes one request's draft tokens, and does so less often while they are rejected."""

    def __init__(self, config: SpeculativeConfig, token_ids: list[int]) -> None:
        """`token_ids` is the request's own list, which grows as the request does."""
        self._config = config
        self._token_ids = token_ids
        self._text = ""  # a character for each token, so that searching runs at the speed of C
        self._draft: list[int] = []  # the latest, which followed `_text`
        self._misses_in_a_row = 0
        self._steps_to_skip = 0

    def propose(self, max_tokens: int) -> list[int]:
        new_tokens = self._token_ids[len(self._text) :]
        self._text += "".join(map(chr, new_tokens))
        if self._draft and new_tokens:
            self._observe(was_hit=self._draft[0] == new_tokens[0])
        if self._steps_to_skip:
            self._steps_to_skip -= 1
            self._draft = []
        else:
            self._draft = self._find(max_tokens)
        return self._draft

    def _find(self, count: int) -> list[int]:
        config = self._config
        shortest = min(config.prompt_lookup_min, config.prompt_lookup_max)
        for size in range(config.prompt_lookup_max, shortest - 1, -1):
            found = self._text.rfind(self._text[-size:], 0, -1)
            if found >= 0:
                following = self._token_ids[found + size : found + size + count]
                # A match close to the end means that the text loops, so repeat what follows it.
                return (following * count)[:count]
        return []

    def _observe(self, *, was_hit: bool) -> None:
        """From the second miss in a row, skip 1 step, then 2, then 4, and so on."""
        self._misses_in_a_row = 0 if was_hit else self._misses_in_a_row + 1
        self._steps_to_skip = min(MAX_SKIPPED_STEPS, 2**self._misses_in_a_row // 4)
