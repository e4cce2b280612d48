"""Turns step plans into tensors and runs the model on them, without waiting for the device."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from tailrace_engine.messages import TokenLogprobs
from tailrace_engine.models.base import Model
from tailrace_engine.runner.device_state import DeviceState
from tailrace_engine.runner.input_batch import InputBatch
from tailrace_engine.sampling.logprobs import log_probabilities, score
from tailrace_engine.sampling.sampler import Draw, Sampler
from tailrace_engine.scheduler.plan import Masks, SamplerOutput, StepPlan
from tailrace_engine.scheduler.scheduler import SchedulerConfig
from tailrace_kernels.copies import download, upload

SCORED_AT_ONCE = 64  # a whole prompt's logits would take gigabytes

Scores = Callable[[], list[TokenLogprobs]]


class ModelRunner:
    def __init__(
        self,
        model: Model,
        limits: SchedulerConfig,
        max_model_len: int,
        kv_dtype: torch.dtype,
        *,
        eager: bool = False,
    ) -> None:
        self.model, self._device = model, model.ops.device
        self._state = state = DeviceState(model, limits, max_model_len, kv_dtype)
        self.caches = state.caches
        self._sampler = Sampler(model.ops, state.tokens)
        padded = (lambda count: count) if eager else model.ops.padded
        self._inputs = InputBatch(state, limits.max_num_batched_tokens, padded)
        self._following, batch = state.tokens[:, 1:], self._inputs.batch
        forward = partial(model.forward, caches=self.caches)
        self._forward: Callable[[int], Tensor] = (
            (lambda count: forward(batch.first(count)))
            if eager
            else model.ops.capture(forward, batch)
        )
        self._draws: list[Draw] = []
        self._places = self._inputs.first(0)  # the draws' rows and positions
        self._prompt_scores: dict[int, list[Scores]] = {}

    def forward(self, plan: StepPlan) -> Tensor | None:
        """Return the logits that the plan asks for, in its order, or None if it asks for none."""
        self._state.update(plan)
        for admission in plan.new_requests:
            self._sampler.admit(admission)

        rows: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        origins = {}  # where each row's position 0 would be in the batch
        for row, start, size, num_logits in plan.chunks:
            origins[row] = len(rows) - start
            rows += [row] * size
            positions += range(start, start + size)
            wanted += range(len(rows) - num_logits, len(rows))
        count = len(rows)
        to_score = [origins[row] + at for row, scored in plan.scored.items() for at in scored]
        self._inputs.fill(rows, positions, wanted + to_score)

        hidden = self._forward(count)
        self._draws = [Draw(rows[index], positions[index]) for index in wanted]
        self._prompt_scores = {
            row: self._score_prompt(hidden, origins[row], row, scored)
            for row, scored in plan.scored.items()
        }
        if not wanted:
            return None
        if len(wanted) == count:
            self._places = self._inputs.first(count)
        else:
            picked = [wanted, *zip(*self._draws, strict=True)]
            indexes, owners, at = upload(picked, self._device)
            hidden, self._places = hidden.index_select(0, indexes), (owners, at)
        return self.model.compute_logits(hidden)

    def sample(
        self, plan: StepPlan, logits: Tensor | None, masks: Masks
    ) -> Callable[[], list[SamplerOutput]]:
        sampling, prompt_scores = self._sampler.sampling, self._prompt_scores
        is_scored = [sampling[chunk.row].logprobs is not None for chunk in plan.chunks]
        drawn, scores = (lambda: [[]], list) if logits is None else self._draw(logits, masks)

        def read() -> list[SamplerOutput]:
            each_token, each_score = iter(drawn()[0]), iter(scores())
            return [
                SamplerOutput(
                    list(islice(each_token, count)),
                    list(islice(each_score, count)) if scored else (),
                    [each for piece in prompt_scores.get(row, ()) for each in piece()],
                )
                for (row, _, _, count), scored in zip(plan.chunks, is_scored, strict=True)
            ]

        return read

    def _draw(self, logits: Tensor, masks: Masks) -> tuple[Callable[[], list[Any]], Scores]:
        draws, sampling = self._draws, self._sampler.sampling
        counts = {
            index: count
            for index, draw in enumerate(draws)
            if (count := sampling[draw.row].logprobs) is not None
        }
        if counts:
            scored = upload(list(counts), self._device)
            logprobs = log_probabilities(logits.index_select(0, scored))
        tokens = self._sampler.sample(logits, draws, *self._places, masks)
        self._following.index_put_(self._places, tokens)
        if not counts:
            return download(tokens), list
        return download(tokens), score(logprobs, tokens[scored], list(counts.values()))

    def _score_prompt(self, hidden: Tensor, origin: int, row: int, scored: range) -> list[Scores]:
        count, pieces = self._sampler.sampling[row].prompt_logprobs or 0, []
        for start in scored[::SCORED_AT_ONCE]:
            end = min(start + SCORED_AT_ONCE, scored.stop)
            logprobs = log_probabilities(
                self.model.compute_logits(hidden[origin + start : origin + end])
            )
            following = self._state.tokens[row, start + 1 : end + 1]
            pieces.append(score(logprobs, following, [count] * (end - start)))
        return pieces
