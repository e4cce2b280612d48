"""Token counts of a call."""

from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.output.delta import Delta


class Usage:
    """A prompt counts once however many samples it has, and so do its cache hits."""

    def __init__(self, call: Call) -> None:
        self.prompt_tokens = sum(map(len, call.prompts))
        self.completion_tokens = self.cached_tokens = 0
        self._n = call.n

    def add(self, delta: Delta) -> None:
        self.completion_tokens += len(delta.token_ids)
        if delta.index % self._n == 0:
            self.cached_tokens += delta.num_cached_tokens
