"""What the back ends share in packing and applying LoRA adapters."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.ops import Batch
from tailrace_kernels.params import LoraUpdate


def merge_updates(updates: Sequence[LoraUpdate], outputs: int, inputs: int) -> list[LoraUpdate]:
    """Check the updates of one matrix, and merge each adapter's into one that spans all outputs."""
    for update in updates:
        check_update(update, outputs, inputs)
    merged = []
    for adapter in sorted({update.adapter for update in updates}):
        own = [update for update in updates if update.adapter == adapter]
        a = torch.cat([update.a for update in own])
        b = torch.cat([b_for_all_outputs(update, outputs) for update in own], dim=1)
        merged.append(LoraUpdate(adapter, a, b))
    return merged


def check_update(update: LoraUpdate, outputs: int, inputs: int) -> None:
    if update.adapter < 1:
        raise ValueError(f"adapters are numbered from 1, not {update.adapter}")
    rank = len(update.a)
    shapes_agree = rank > 0 and update.a.shape[1:] == (inputs,) and update.b.shape[1:] == (rank,)
    if not shapes_agree or not 0 <= update.first_output <= outputs - len(update.b):
        raise ValueError(
            f"a LoRA update with A {list(update.a.shape)} and B {list(update.b.shape)} at output "
            f"{update.first_output} does not fit a matrix of shape [{outputs}, {inputs}]"
        )


def b_for_all_outputs(update: LoraUpdate, outputs: int) -> Tensor:
    rows_after = outputs - update.first_output - len(update.b)
    return functional.pad(update.b, (0, 0, update.first_output, rows_after))


def rows_and_adapters(batch: Batch | None) -> tuple[Tensor, Tensor]:
    """Return each token's row and each row's adapter."""
    if batch is None or batch.adapters is None:
        raise ValueError("a matrix with LoRA adapters needs a batch that names each row's adapter")
    return batch.rows, batch.adapters
