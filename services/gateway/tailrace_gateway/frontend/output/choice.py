"""Turns the events of one choice into deltas."""

from array import array

from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.output.detokenizer import Detokenizer
from tailrace_shared.events import Fold
from tailrace_shared.v1.events_pb2 import Event, Score


class OpenChoice:
    """A choice that has not finished. A continuation replaces its `request` and its `fold`."""

    def __init__(self, call: Call, index: int) -> None:
        self.request = call.requests[index]
        self.fold = Fold()
        self.token_ids = array("i")  # all that it has generated
        self._detokenizer = Detokenizer(
            index, call.model.tokenizer, call.detokenize_options, self.request.id
        )
        self._prompt_scores: list[Score] = []

    def decode(self, event: Event) -> Delta | None:
        """Take an event that the fold accepted. One with no tokens and no finish makes no delta."""
        is_last = bool(event.finish)
        tokens = event.tokens
        token_ids = tokens.ids
        if not (is_last or token_ids):
            # Prompt scores wait for the first delta. After a failover, some of them come again.
            num_known = len(self._prompt_scores) - event.prompt_scores.start
            self._prompt_scores += event.prompt_scores.scores[num_known:]
            return None
        delta = self._detokenizer.feed(token_ids, is_last=is_last)
        self.token_ids.extend(delta.token_ids)
        delta.num_cached_tokens = tokens.num_cached_tokens
        delta.queue_seconds = tokens.queue_seconds
        if tokens.scores:
            # A stop string may have cut the event's tokens short.
            delta.scores = tokens.scores[: len(delta.token_ids)]
        if self._prompt_scores:
            delta.prompt_scores = self._prompt_scores
            self._prompt_scores = []
        if is_last:
            delta.embedding = event.embedding.values
        return delta
