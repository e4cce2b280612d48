"""Turns step plans into tensors and runs the model on them, without waiting for the device."""

from collections.abc import Callable
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from tailrace_engine.models.base import Model
from tailrace_engine.runner.device_state import DeviceState
from tailrace_engine.runner.input_batch import InputBatch
from tailrace_engine.sampling.logprobs import PendingLogprobs, gather_logprobs, log_softmax
from tailrace_engine.sampling.processors import Draw
from tailrace_engine.sampling.sampler import Sampler
from tailrace_engine.scheduler.plan import Masks, SamplerOutput, StepPlan
from tailrace_engine.scheduler.scheduler import SchedulerConfig
from tailrace_kernels.copies import download, upload

PROMPT_LOGITS_AT_ONCE = 64  # positions; a whole prompt's logits would take gigabytes


class ModelRunner:
    def __init__(
        self,
        model: Model,
        config: SchedulerConfig,
        max_model_len: int,
        kv_dtype: torch.dtype,
        *,
        eager: bool = False,
        share_states: bool = False,
    ) -> None:
        self.model = model
        self.config = config
        self._device = model.ops.device
        self._state = DeviceState(model, config, max_model_len, kv_dtype, share_states=share_states)
        self.caches = self._state.caches.layers
        self._next_tokens = self._state.tokens[:, 1:]  # at each position, the token that follows
        self._sampler = Sampler(model.ops, self._state.tokens, model.vocab_size)

        forward = partial(model.forward, caches=self.caches)
        self._run_model: Callable[[int], Tensor]
        if eager or not model.can_capture:
            self._inputs = InputBatch(self._state, config.max_num_batched_tokens, lambda size: size)
            batch = self._inputs.batch
            self._run_model = lambda num_tokens: forward(batch.first(num_tokens))
        else:
            self._inputs = InputBatch(self._state, config.max_num_batched_tokens, model.ops.padded)
            self._run_model = model.ops.capture(forward, self._inputs.batch)

        # What `forward` leaves for `sample`.
        self._draws: list[Draw] = []
        self._draw_rows = self._inputs.views(0).rows
        self._draw_positions = self._inputs.views(0).positions
        self._prompt_logprobs: dict[int, list[PendingLogprobs]] = {}  # by row

    def forward(self, plan: StepPlan) -> Tensor | None:
        """Return the logits that the plan asks for, in its order, or None if it asks for none."""
        self._state.update(plan)
        for request in plan.new_requests:
            self._sampler.add_request(request)

        rows: list[int] = []
        positions: list[int] = []
        to_sample: list[int] = []  # indexes into the batch
        offsets = {}  # by row: a token's index in the batch, less its position
        for row, start, size, num_logits in plan.chunks:
            offsets[row] = len(rows) - start
            rows += [row] * size
            positions += range(start, start + size)
            to_sample += range(len(rows) - num_logits, len(rows))
        wanted = list(to_sample)
        for row, span in plan.prompt_logprobs.items():
            wanted += range(offsets[row] + span.start, offsets[row] + span.stop)
        drafts: list[int] = []
        for row, start, token_ids in plan.drafts:
            drafts += range(offsets[row] + start, offsets[row] + start + len(token_ids))
        self._inputs.fill(rows, positions, wanted, drafts)

        hidden = self._run_model(len(rows))

        self._prompt_logprobs = {
            row: self._compute_prompt_logprobs(hidden, offsets[row], row, span)
            for row, span in plan.prompt_logprobs.items()
        }
        self._draws = [
            Draw(logits_row, rows[index], positions[index])
            for logits_row, index in enumerate(to_sample)
        ]
        if not to_sample:
            return None
        return self.model.compute_logits(self._select_draws(hidden, to_sample, len(rows)))

    def sample(
        self, plan: StepPlan, logits: Tensor | None, masks: Masks
    ) -> Callable[[], list[SamplerOutput]]:
        # The next step may reuse these fields and rows before the results are read.
        prompt_logprobs = self._prompt_logprobs
        has_logprobs = [self._sampler.sampling[c.row].logprobs is not None for c in plan.chunks]
        wait_for_tokens: Callable[[], list[int]] = list
        wait_for_logprobs: PendingLogprobs = list
        if logits is not None:
            wait_for_tokens, wait_for_logprobs = self._sample_tokens(logits, masks)

        def wait_for_results() -> list[SamplerOutput]:
            tokens = iter(wait_for_tokens())
            logprobs = iter(wait_for_logprobs())
            results = []
            for chunk, wants_logprobs in zip(plan.chunks, has_logprobs, strict=True):
                result = SamplerOutput(
                    tokens=list(islice(tokens, chunk.num_logits)),
                    logprobs=list(islice(logprobs, chunk.num_logits)) if wants_logprobs else (),
                    prompt_logprobs=[
                        each for wait in prompt_logprobs.get(chunk.row, ()) for each in wait()
                    ],
                )
                results.append(result)
            return results

        return wait_for_results

    def _select_draws(self, hidden: Tensor, indexes: list[int], num_tokens: int) -> Tensor:
        """Return the hidden states to sample from, and put their places on the device."""
        if len(indexes) == num_tokens:  # a step of decodes, which needs no copy
            views = self._inputs.views(num_tokens)
            self._draw_rows = views.rows
            self._draw_positions = views.positions
            return hidden
        rows = [draw.row for draw in self._draws]
        positions = [draw.position for draw in self._draws]
        table = upload([indexes, rows, positions], self._device)
        selected, self._draw_rows, self._draw_positions = table
        return hidden.index_select(0, selected)

    def _sample_tokens(
        self, logits: Tensor, masks: Masks
    ) -> tuple[Callable[[], list[int]], PendingLogprobs]:
        top_counts = {}  # by row of logits, for the requests that want log-probabilities
        for draw in self._draws:
            count = self._sampler.sampling[draw.row].logprobs
            if count is not None:
                top_counts[draw.logits_row] = count
        if top_counts:
            # They are those of the raw logits, which sampling changes in place.
            selected = upload(list(top_counts), self._device)
            raw_logprobs = log_softmax(logits.index_select(0, selected))

        rows = self._draw_rows
        positions = self._draw_positions
        tokens = self._sampler.sample(logits, self._draws, rows, positions, masks)
        self._next_tokens.index_put_((rows, positions), tokens)

        wait_for_copy = download(tokens)
        wait_for_logprobs: PendingLogprobs = list
        if top_counts:
            counts = list(top_counts.values())
            wait_for_logprobs = gather_logprobs(raw_logprobs, tokens[selected], counts)
        return lambda: wait_for_copy()[0], wait_for_logprobs

    def _compute_prompt_logprobs(
        self, hidden: Tensor, offset: int, row: int, span: range
    ) -> list[PendingLogprobs]:
        top_count = self._sampler.sampling[row].prompt_logprobs or 0
        pieces = []
        for start in span[::PROMPT_LOGITS_AT_ONCE]:
            end = min(start + PROMPT_LOGITS_AT_ONCE, span.stop)
            logprobs = log_softmax(self.model.compute_logits(hidden[offset + start : offset + end]))
            next_tokens = self._next_tokens[row, start:end]
            pieces.append(gather_logprobs(logprobs, next_tokens, [top_count] * (end - start)))
        return pieces
