"""One rank's share of a tensor-parallel model, and the collectives that join the shares."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from tailrace_kernels.ops import Ops
from tailrace_shared.errors import StartupError


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1  # the number of ranks

    def check(self, num_heads: int, num_kv_heads: int) -> None:
        """Refuse a number of ranks that a layer's heads cannot be split across."""
        if num_heads % num_kv_heads:
            raise StartupError(
                f"config.json is not valid: {num_heads} heads cannot share {num_kv_heads} KV heads"
            )

        def fits(size: int) -> bool:
            splits_kv_heads = num_kv_heads % size == 0 or size % num_kv_heads == 0
            return num_heads % size == 0 and splits_kv_heads

        if not fits(self.size):
            sizes = ", ".join(str(size) for size in range(1, num_heads + 1) if fits(size))
            raise StartupError(
                f"--tensor-parallel-size {self.size} does not divide the model's {num_heads} heads "
                f"and {num_kv_heads} KV heads: use one of {sizes}"
            )

    def check_groups(self, num_heads: int, num_groups: int, what: str) -> None:
        """Refuse a number of ranks that would split a group of a recurrent layer's heads."""
        if num_heads % num_groups:
            raise StartupError(
                f"config.json is not valid: {num_groups} {what} do not divide its {num_heads} heads"
            )
        if num_groups % self.size:
            raise StartupError(
                f"--tensor-parallel-size {self.size} does not divide the {num_groups} {what}"
            )

    def refuse(self, what: str) -> None:
        """Refuse several ranks, for a layer that cannot be split."""
        if self.size > 1:
            raise StartupError(f"--tensor-parallel-size {self.size} is not supported with {what}")

    def part(self, count: int) -> range:
        """This rank's part of `count` items. The parts are equal, but the last may be shorter."""
        length = self.longest_part(count)
        return range(count)[self.rank * length : (self.rank + 1) * length]

    def longest_part(self, count: int) -> int:
        return math.ceil(count / self.size)

    def heads(self, num_heads: int) -> range:
        """This rank's heads. With fewer heads than ranks, several ranks hold the same head."""
        first = self.rank * num_heads // self.size
        return range(first, first + max(1, num_heads // self.size))

    def channels(self, num_heads: int, head_dim: int) -> range:
        """The columns of this rank's heads, in a matrix that has all heads side by side."""
        heads = self.heads(num_heads)
        return range(heads.start * head_dim, heads.stop * head_dim)

    def min_over_ranks(self, value: int, device: torch.device) -> int:
        if self.size == 1:
            return value
        lowest = torch.tensor(value, device=device)
        distributed.all_reduce(lowest, distributed.ReduceOp.MIN)
        return int(lowest)

    def all_reduce(self, ops: Ops[Any], x: Tensor) -> None:
        """Replace `x` with its sum over all ranks. A captured forward pass may call this."""
        if self.size > 1:
            ops.host_callback(distributed.all_reduce, x)

    def all_gather(self, x: Tensor, count: int) -> Tensor:
        """Join `count` columns, of which each rank's `x` holds its `part` and then padding."""
        if self.size == 1:
            return x if x.shape[1] == count else x[:, :count].contiguous()
        padded = [torch.empty_like(x) for _ in range(self.size)]
        distributed.all_gather(padded, x)
        parts = []
        for rank, columns in enumerate(padded):
            length = len(Shard(rank, self.size).part(count))
            parts.append(columns[:, :length])
        return torch.cat(parts, dim=1)
