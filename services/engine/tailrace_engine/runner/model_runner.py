"""Turns step plans into tensors and runs the model on them, without waiting for the device."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from tailrace_engine.messages import TokenLogprobs
from tailrace_engine.models.base import Model
from tailrace_engine.runner.device_state import DeviceState
from tailrace_engine.runner.input_batch import InputBatch, StepTokens
from tailrace_engine.runner.mtp_runner import MtpRunner
from tailrace_engine.sampling.logprobs import PendingLogprobs, gather_logprobs, log_softmax
from tailrace_engine.sampling.processors import Draw, Draws
from tailrace_engine.sampling.sampler import Sampler
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.plan import Guess, Masks, Place, SamplerOutput, StepPlan
from tailrace_kernels.copies import download, upload

PROMPT_LOGITS_AT_ONCE = 64  # positions; a whole prompt's logits would take gigabytes
NO_DRAWS = Draws((), ())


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

        self._is_eager = eager or not (model.can_capture and model.ops.can_capture)
        self._inputs, self._run_model = self._prepare_pass()
        self._mtp = self._prepare_mtp()

        # What `forward` leaves for `sample`.
        self._is_one_draw_each = False
        self._draws = NO_DRAWS
        self._draw_rows = self._inputs.views(0).rows
        self._draw_positions = self._inputs.views(0).positions
        self._prompt_logprobs: dict[int, list[PendingLogprobs]] = {}  # by row
        self._for_mtp: tuple[Tensor, StepTokens] | None = None

    def forward(self, plan: StepPlan) -> Tensor | None:
        """Return the logits that the plan asks for, in its order, or None if it asks for none."""
        self._state.update(plan)
        for request in plan.new_requests:
            self._sampler.add_request(request)
        if not plan.chunks:
            self._prompt_logprobs = {}
            self._draws = NO_DRAWS
            return None

        tokens = self._inputs.fill(plan)
        self._is_one_draw_each = tokens.is_all_decodes
        hidden = self._run_model(len(tokens.rows))
        if self._mtp:
            self._for_mtp = hidden, tokens
        self._prompt_logprobs = {
            row: self._compute_prompt_logprobs(hidden, tokens.offsets[row], row, span)
            for row, span in plan.prompt_logprobs.items()
        }
        if not tokens.to_sample:
            self._draws = NO_DRAWS
            return None
        return self.model.compute_logits(self._select_draws(hidden, tokens))

    def sample(
        self, plan: StepPlan, logits: Tensor | None, masks: Masks
    ) -> Callable[[], SamplerOutput]:
        # The next step may reuse these fields and rows before the results are read.
        prompt_logprobs = self._prompt_logprobs
        scored_draws = self._draws.of_rows(self._sampler.top_counts)
        is_one_draw_each = self._is_one_draw_each
        wait_for_tokens: Callable[[], list[int]] = list
        wait_for_logprobs: PendingLogprobs = list
        wait_for_saved = self._state.caches.transfer.take_saved()
        if logits is not None:
            wait_for_tokens, wait_for_logprobs = self._sample_tokens(logits, masks, scored_draws)
        if self._mtp and self._for_mtp:
            self._mtp.follow(*self._for_mtp)
            self._for_mtp = None

        def wait_for_results() -> SamplerOutput:
            tokens = wait_for_tokens()
            if is_one_draw_each:
                by_chunk = [[token] for token in tokens]
            else:
                remaining = iter(tokens)
                by_chunk = [list(islice(remaining, chunk.num_logits)) for chunk in plan.chunks]
            logprobs: dict[int, list[TokenLogprobs]] = {}
            for draw, each in zip(scored_draws, wait_for_logprobs(), strict=True):
                logprobs.setdefault(draw.row, []).append(each)
            of_prompts = {
                row: [each for wait in pieces for each in wait()]
                for row, pieces in prompt_logprobs.items()
            }
            return SamplerOutput(by_chunk, logprobs, of_prompts, wait_for_saved())

        return wait_for_results

    def guess(self, places: Sequence[Place]) -> Sequence[Guess | None]:
        """Run the model's multi-token head, between steps."""
        assert self._mtp
        return self._mtp.guess(places)

    def set_adapter(self, number: int, source: str | None) -> None:
        self.model.set_adapter(number, source)
        del self._run_model, self._mtp  # frees the old passes' memory for the new ones
        self._inputs, self._run_model = self._prepare_pass()
        self._mtp = self._prepare_mtp()

    def _prepare_mtp(self) -> MtpRunner | None:
        if not self.model.mtp_head:
            return None
        return MtpRunner(self.model, self._state, self._inputs, self._sampler, eager=self._is_eager)

    def _prepare_pass(self) -> tuple[InputBatch, Callable[[int], Tensor]]:
        """A new batch is all padding, so capturing a pass on it touches no request's cache."""
        ops = self.model.ops
        max_tokens = self.config.max_step_tokens
        forward = partial(self.model.forward, caches=self.caches)
        if self._is_eager:
            inputs = InputBatch(self._state, max_tokens, lambda size: size)
            return inputs, lambda num_tokens: forward(inputs.batch.first(num_tokens))
        inputs = InputBatch(self._state, max_tokens, ops.padded)
        return inputs, ops.capture(forward, inputs.batch)

    def _select_draws(self, hidden: Tensor, tokens: StepTokens) -> Tensor:
        """Return the hidden states to sample from, and put their places on the device."""
        indexes = tokens.to_sample
        if len(indexes) == len(tokens.rows):  # a step of decodes, which needs no copy
            views = self._inputs.views(len(indexes))
            self._draws = Draws(tokens.rows, tokens.positions)
            self._draw_rows = views.rows
            self._draw_positions = views.positions
            return hidden
        rows = [tokens.rows[index] for index in indexes]
        positions = [tokens.positions[index] for index in indexes]
        self._draws = Draws(rows, positions)
        table = upload([indexes, rows, positions], self._device)
        selected, self._draw_rows, self._draw_positions = table
        return hidden.index_select(0, selected)

    def _sample_tokens(
        self, logits: Tensor, masks: Masks, scored_draws: list[Draw]
    ) -> tuple[Callable[[], list[int]], PendingLogprobs]:
        """`scored_draws` are those of the requests that want log-probabilities."""
        top_counts = {draw.logits_row: self._sampler.top_counts[draw.row] for draw in scored_draws}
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
