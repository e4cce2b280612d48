"""Speculation: guesses that text which has come before will go on as it did then."""

import json
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from tailrace_engine.scheduler.request import Request
from tailrace_shared.errors import StartupError

LONGEST_PAUSE = 16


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
        if (method := options.pop("method", None) or options.pop("model", None)) != "ngram":
            raise StartupError(f"--speculative-config: the method must be 'ngram', not {method!r}")
        for name, value in options.items():
            if name not in cls.__dataclass_fields__:
                raise StartupError(f"--speculative-config: {name} is not supported")
            if type(value) is not int or value < 1:
                raise StartupError(f"--speculative-config: {name} must be a whole number from 1")
        return cls(**options)


@dataclass(slots=True)
class Trail:
    text: str = ""  # a character for each token, so that searching runs at the speed of C
    misses: int = 0  # in a row
    pause: int = 0


class NgramProposer:
    def __init__(self, options: SpeculativeConfig) -> None:
        self._options = options
        self._trails: WeakKeyDictionary[Request, Trail] = WeakKeyDictionary()

    def propose(self, request: Request, room: int, batch_size: int) -> list[int]:
        options = self._options
        if room < 1 or batch_size > options.disable_by_batch_size or request.is_constrained:
            return []
        trail = self._trails.setdefault(request, Trail())
        if trail.pause:
            trail.pause -= 1
            return []
        text = trail.text = trail.text + "".join(map(chr, request.token_ids[len(trail.text) :]))
        shortest = min(options.prompt_lookup_min, options.prompt_lookup_max)
        for size in range(options.prompt_lookup_max, shortest - 1, -1):
            if (found := text.rfind(text[-size:], 0, -1)) >= 0:
                count = min(room, options.num_speculative_tokens)
                following = request.token_ids[found + size : found + size + count]
                return (following * count)[:count]  # a match near the end is a loop
        return []

    def learn(self, request: Request, accepted: int) -> None:
        trail = self._trails[request]
        trail.misses = 0 if accepted else trail.misses + 1
        trail.pause = min(LONGEST_PAUSE, (1 << trail.misses) >> 2)
