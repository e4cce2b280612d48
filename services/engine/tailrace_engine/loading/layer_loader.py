"""Makes a model's parts from a checkpoint: shard, fuse, add adapters, quantize, pack."""

from dataclasses import dataclass, field
from typing import Generic, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_engine.layers.shard import Shard
from tailrace_engine.loading.adapters import Adapters
from tailrace_engine.loading.weights import Weights
from tailrace_engine.models.decoder import Projection
from tailrace_kernels.ops import Activation, Norm, Ops, Packed

HEAD = "lm_head"


class Part(NamedTuple):
    """The outputs that this rank keeps of a module's matrix."""

    module: str
    outputs: int
    kept: range


@dataclass(frozen=True)
class LayerLoader(Generic[Packed]):
    ops: Ops[Packed]
    weights: Weights
    shard: Shard = field(default_factory=Shard)
    adapters: Adapters = field(default_factory=Adapters)
    bits: int | None = None
    transposed: bool = False  # matrices are stored as [inputs, outputs]

    def norm(self, module: str, size: int, eps: float, *, centred: bool = False) -> Norm:
        def vector(name: str) -> Tensor:
            return self.weights.vector(f"{module}.{name}", size).to(self.ops.device)

        return Norm(vector("weight"), eps, vector("bias") if centred else None)

    def column_parallel(
        self, parts: list[Part], inputs: int, activation: Activation = "none", *, biased: bool
    ) -> Projection[Packed]:
        """Each rank computes some of the outputs."""
        return self._projection(parts, inputs, range(inputs), activation, self._bias(parts, biased))

    def row_parallel(
        self, module: str, inputs: int, kept: range, outputs: int, *, biased: bool
    ) -> Projection[Packed]:
        """Each rank has some of the inputs, and the ranks' results are summed."""
        parts = [Part(module, outputs, range(outputs))]
        bias = self._bias(parts, biased)
        return self._projection(parts, inputs, kept, "none", bias if self.shard.rank == 0 else None)

    def table(self, module: str, rows: int, width: int) -> Packed:
        return self.ops.pack(self.weights.matrix(f"{module}.weight", rows, width))

    def vocabulary(
        self, embedding: str, size: int, width: int, *, tied: bool
    ) -> tuple[Packed, Packed]:
        """The head stays at 8 bits when the rest has 4: it is the most sensitive matrix."""
        head = HEAD
        if tied:
            embedding, head = self._tie(embedding)
        kept = self.shard.part(size)

        def read(module: str) -> Tensor:
            matrix = self.weights.matrix(f"{module}.weight", size, width, kept)
            if self.shard.size == 1:
                return matrix
            # Rows of zeros, the first of which stands for other ranks' tokens.
            return functional.pad(matrix, (0, 0, 0, -(-size // self.shard.size) + 1 - len(kept)))

        table = self.ops.pack(read(embedding))
        if head == embedding and not self.bits:
            return table, table
        return table, self.ops.pack(read(head), bits=8 if self.bits else None)

    def _tie(self, embedding: str) -> tuple[str, str]:
        """As in Transformers, either stands for both, but a head with values of its own is kept."""
        if f"{HEAD}.weight" not in self.weights:
            return embedding, embedding
        if f"{embedding}.weight" not in self.weights:
            return HEAD, HEAD
        if self.weights.is_copy(f"{HEAD}.weight", f"{embedding}.weight"):
            return embedding, embedding
        return embedding, HEAD

    def _bias(self, parts: list[Part], biased: bool) -> Tensor | None:
        if not biased:
            return None
        return torch.cat([self.weights.bias(f"{p.module}.bias", p.outputs)[p.kept] for p in parts])

    def _projection(
        self,
        parts: list[Part],
        inputs: int,
        columns: range,
        activation: Activation,
        bias: Tensor | None,
    ) -> Projection[Packed]:
        matrix = torch.cat([self._read(part, inputs, columns) for part in parts])
        lows, highs, owners = [], [], []
        for module, outputs in {part.module: part.outputs for part in parts}.items():
            for adapter, a, b in self.adapters.take(module, outputs, inputs):
                own = [
                    b[p.kept] if p.module == module else b.new_zeros(len(p.kept), len(a))
                    for p in parts
                ]
                lows.append(a[:, columns])
                highs.append(torch.cat(own).to(matrix))
                owners += [adapter] * len(a)
        if not owners:
            return Projection(self.ops.pack(matrix, bias, activation, self.bits))
        return Projection(
            self.ops.pack(torch.cat([matrix, *highs], dim=1), bias, activation, self.bits),
            self.ops.pack(torch.cat(lows).to(matrix)),
            torch.tensor(owners, dtype=torch.int32, device=self.ops.device),
        )

    def _read(self, part: Part, inputs: int, columns: range) -> Tensor:
        name = f"{part.module}.weight"
        if self.transposed:
            return self.weights.matrix(name, inputs, part.outputs, columns, part.kept).T
        return self.weights.matrix(name, part.outputs, inputs, part.kept, columns)
