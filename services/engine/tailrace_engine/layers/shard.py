"""One rank's share of a model."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from tailrace_shared.errors import StartupError


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def check(self, heads: int, kv_heads: int) -> None:
        def fits(size: int) -> bool:
            return heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)

        if not fits(self.size):
            sizes = ", ".join(str(size) for size in range(1, heads + 1) if fits(size))
            raise StartupError(
                f"--tensor-parallel-size {self.size} does not divide the model's {heads} heads and "
                f"{kv_heads} KV heads: use one of {sizes}"
            )

    def part(self, count: int) -> range:
        """Equal parts, but for the last, which may be shorter."""
        each = -(-count // self.size)
        return range(count)[self.rank * each : (self.rank + 1) * each]

    def heads(self, count: int, head_dim: int) -> range:
        """The channels of this rank's heads. Ranks share a head where there are too few."""
        first = self.rank * count // self.size
        return range(first * head_dim, (first + max(1, count // self.size)) * head_dim)

    def least(self, value: int, device: torch.device) -> int:
        """The lowest of all ranks' values."""
        if self.size == 1:
            return value
        distributed.all_reduce(
            shared := torch.tensor(value, device=device), distributed.ReduceOp.MIN
        )
        return int(shared)

    def gather(self, part: Tensor, count: int) -> Tensor:
        """All `count` columns, from each rank's `part` of them."""
        parts = [torch.empty_like(part) for _ in range(self.size)]
        distributed.all_gather(parts, part)
        sizes = (len(Shard(rank, self.size).part(count)) for rank in range(self.size))
        return torch.cat([each[:, :size] for each, size in zip(parts, sizes, strict=True)], dim=1)
