"""Turns step plans into tensors and runs the model on them."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from tailrace_engine.models.decoder import Decoder
from tailrace_engine.plan import StepPlan, Tokens
from tailrace_engine.sampler import Sampler
from tailrace_engine.scheduler import Limits
from tailrace_kernels.memory import lazy_zeros
from tailrace_kernels.ops import Batch


class ModelRunner:
    """Owns the device's state: the KV caches, and a row of tokens and blocks for each request."""

    def __init__(
        self,
        model: Decoder[Any],
        limits: Limits,
        max_model_len: int,
        kv_dtype: torch.dtype,
        *,
        eager: bool = False,
    ) -> None:
        self.model = model
        self.caches = [
            lazy_zeros((limits.num_blocks, *shape), kv_dtype)
            for shape in model.kv_block_shapes(limits.block_size)
        ]
        rows, max_blocks = limits.max_num_seqs, -(-max_model_len // limits.block_size)
        tokens = lazy_zeros((rows, max_model_len), torch.int32, huge=False)
        block_tables = lazy_zeros((rows, max_blocks), torch.int32, huge=False)
        inputs = torch.zeros(3, limits.max_num_batched_tokens, dtype=torch.int32)
        draws = torch.zeros(2, limits.max_num_batched_tokens, dtype=torch.int32)
        self._sampler = Sampler(model.ops, tokens)
        self._draws = draws.unbind()
        # NumPy views of the same memory: indexing them costs a tenth of what torch's does.
        self._tokens, self._block_tables = tokens.numpy(), block_tables.numpy()
        self._inputs, self._draw_inputs = inputs.numpy(), draws.numpy()

        batch = Batch(inputs[0], inputs[1], inputs[2], block_tables)
        forward = partial(model.forward, caches=self.caches)
        self._forward: Callable[[int], Tensor] = (
            (lambda count: forward(batch.first(count)))
            if eager
            else model.ops.capture(forward, batch)
        )

    def forward(self, plan: StepPlan) -> Tensor | None:
        """Return the logits that the plan asks for, in its order, or None if it asks for none."""
        for admission in plan.admissions:
            self._tokens[admission.row, : len(admission.token_ids)] = admission.token_ids
            self._sampler.admit(admission)
        for row, first, ids in plan.blocks:
            self._block_tables[row, first : first + len(ids)] = ids

        rows: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for row, start, size, num_logits in plan.chunks:
            rows += [row] * size
            positions += range(start, start + size)
            wanted += range(len(rows) - num_logits, len(rows))
        count, inputs = len(rows), self._inputs
        inputs[1:, :count] = positions, rows
        inputs[0, :count] = self._tokens[inputs[2, :count], inputs[1, :count]]
        self._draw_inputs[:, : len(wanted)] = inputs[1:, wanted]

        hidden = self._forward(count)
        if not wanted:
            return None
        return self.model.logits(hidden if len(wanted) == count else hidden[wanted])

    def sample(
        self, plan: StepPlan, logits: Tensor | None, mask: Tensor | None = None
    ) -> Callable[[], Tokens]:
        """`mask`, of the logits' shape, is False for tokens that may not be drawn."""
        drawn: list[int] = []
        if logits is not None:
            count = logits.shape[0]
            positions, rows = (draw[:count] for draw in self._draws)
            drawn = self._sampler.sample(logits, plan.chunks, rows, positions, mask).tolist()

        flat = iter(drawn)
        tokens = [list(islice(flat, chunk.num_logits)) for chunk in plan.chunks]
        for chunk, new in zip(plan.chunks, tokens, strict=True):
            if new:
                self._tokens[chunk.row, chunk.start + chunk.size] = new[-1]
        return lambda: tokens
