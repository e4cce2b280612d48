"""Inputs that the tests of several back ends share."""

import torch

from tailrace_kernels.ops import Batch, LoraUpdate
from tailrace_kernels.reference import ReferenceOps


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


class LoraCase:
    """A fused matrix of two parts, and a batch that mixes adapters of different ranks.

    Adapter 1 changes both parts, 2 only the second part, and 4 the whole matrix as one part.
    Adapters 3 and 5 leave the matrix alone.
    """

    def __init__(self, dtype, activation="none", bits=None, inputs=150, part=75):
        self.activation = activation
        self.bits = bits
        self.weight = (torch.randn(2 * part, inputs) / inputs**0.5).to(dtype)
        self.bias = torch.randn(2 * part).to(dtype).float()

        def update(adapter, rank, first_output, rows):
            a = torch.randn(rank, inputs) / inputs**0.5
            b = torch.randn(rows, rank) / rank**0.5
            return LoraUpdate(adapter, a.to(dtype).float(), b.to(dtype).float(), first_output)

        self.updates = [
            update(adapter=4, rank=70, first_output=0, rows=2 * part),
            update(adapter=1, rank=8, first_output=0, rows=part),
            update(adapter=2, rank=1, first_output=part, rows=part),
            update(adapter=1, rank=3, first_output=part, rows=part),
        ]
        rows = ints([0] * 3 + [1] * 14 + [2, 3, 4, 5, 2, 1] + [4] * 13 + [2] * 5)
        self.batch = Batch(rows, rows, rows, adapters=ints([0, 1, 2, 3, 4, 5]))
        self.unadapted = torch.isin(rows, ints([0, 3, 5]))
        self.x = torch.randn(len(rows), inputs).to(dtype).float()

    def batch_of(self, tokens):
        rows = self.batch.rows[tokens]
        return Batch(rows, rows, rows, self.batch.adapters)

    def pack_base(self, ops):
        return ops.pack(self.weight, self.bias, self.activation, self.bits)

    def expected(self):
        reference = ReferenceOps()
        adapted = reference.pack_lora(self.pack_base(reference), self.updates)
        return reference.linear(self.x, adapted, self.batch)
