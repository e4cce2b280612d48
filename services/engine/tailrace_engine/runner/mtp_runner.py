"""Runs a model's multi-token prediction head, on the model's own batch and KV pool."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.models.base import Model
from tailrace_engine.runner.device_state import DeviceState
from tailrace_engine.runner.input_batch import InputBatch, StepTokens
from tailrace_engine.sampling.processors import Draws
from tailrace_engine.sampling.sampler import Sampler
from tailrace_engine.scheduler.plan import Chunk, Guess, Place, StepPlan
from tailrace_kernels.copies import download, upload
from tailrace_kernels.ops import Batch


class MtpRunner:
    """At each position the head reads a hidden state and the next token, and predicts a third."""

    def __init__(
        self, model: Model, state: DeviceState, inputs: InputBatch, sampler: Sampler, *, eager: bool
    ) -> None:
        head = model.mtp_head
        assert head
        self._model = model
        self._tokens = state.tokens
        self._inputs = inputs
        self._sampler = sampler
        embedded = head.embed(inputs.batch.token_ids)
        self._hidden = torch.zeros_like(embedded)  # the head's input, at a fixed address
        # The hidden states that the next guesses can go on from, and the index of each.
        self._latest = self._hidden
        self._indexes: dict[Place, int] = {}
        self._step_tokens: StepTokens | None = None  # `_indexes` is made from it on demand

        def forward(batch: Batch) -> Tensor:
            return head(self._hidden[: len(batch.token_ids)], state.caches.layers[-1], batch)

        self._run_head: Callable[[int], Tensor]
        if eager:
            self._run_head = lambda num_tokens: forward(inputs.batch.first(num_tokens))
        else:
            self._run_head = model.ops.capture(forward, inputs.batch)

    def follow(self, hidden: Tensor, tokens: StepTokens) -> None:
        """Cache the head's keys and values for a step, once its tokens have been sampled."""
        count = len(tokens.rows)
        assert self._inputs.batch.wanted is not None
        self._inputs.batch.wanted.zero_()
        self._run(hidden[:count])
        self._latest = self._hidden
        self._step_tokens = tokens

    def guess(self, places: Sequence[Place]) -> list[Guess | None]:
        """Guess the token two after each place, or None if the last pass did not reach it."""
        if self._step_tokens:
            rows, positions, to_sample, _ = self._step_tokens
            self._indexes = {Place(rows[index], positions[index]): index for index in to_sample}
            self._step_tokens = None
        reached = [place for place in places if place in self._indexes]
        guesses = dict(zip(reached, self._guess(reached), strict=True)) if reached else {}
        return [guesses.get(place) for place in places]

    def _guess(self, places: list[Place]) -> list[Guess]:
        indexes = upload([self._indexes[place] for place in places], self._hidden.device, np.int64)
        chunks = [Chunk(row, position, size=1, num_logits=1) for row, position in places]
        self._inputs.fill(StepPlan(chunks=chunks))
        self._latest = self._run(self._latest.index_select(0, indexes))
        following = [Place(row, position + 1) for row, position in places]
        self._indexes = {place: index for index, place in enumerate(following)}

        # A guess is drawn as the model will draw that token: at the next position.
        logits = self._model.compute_logits(self._latest[: len(places)])
        probabilities = logits.softmax(-1).nan_to_num_()
        views = self._inputs.views(len(places))
        positions = views.positions + 1
        draws = Draws([each.row for each in following], [each.position for each in following])
        tokens = self._sampler.sample(logits, draws, views.rows, positions, {})
        self._tokens.index_put_((views.rows, positions + 1), tokens)
        chosen = probabilities.gather(1, tokens.long()[:, None])[:, 0]
        return list(map(Guess, *download(tokens, chosen)()))

    def _run(self, hidden: Tensor) -> Tensor:
        views = self._inputs.views(len(hidden))
        views.token_ids.copy_(self._tokens[views.rows, views.positions + 1])
        self._hidden[: len(hidden)] = hidden
        return self._run_head(len(hidden))
