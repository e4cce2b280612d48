"""Counts a call's tokens."""

from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.output.delta import Delta


class Usage:
    """A prompt counts once however many samples it has, and so do its prefix cache hits."""

    def __init__(self, call: Call) -> None:
        self.prompt_tokens = call.num_prompt_tokens
        self.completion_tokens = 0
        self.reasoning_tokens = 0  # a part of the completion tokens
        self.cached_tokens = 0
        self._n = call.n

    def add(self, delta: Delta) -> None:
        self.completion_tokens += len(delta.token_ids)
        self.reasoning_tokens += delta.num_reasoning_tokens
        is_first_sample = delta.index % self._n == 0
        if is_first_sample:
            self.cached_tokens += delta.num_cached_tokens
