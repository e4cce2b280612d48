"""Inputs that the tests of several back ends share."""

import torch

from tailrace_kernels.ops import Batch, PagedCache, SamplingTable
from tailrace_kernels.params import LoraUpdate
from tailrace_kernels.quantize import quantize, with_flat_scales
from tailrace_kernels.reference import ReferenceOps


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def rounded(weight, bits, ops=None):
    """Quantize a matrix as the engine would for `ops`, if `bits` is set."""
    if not bits:
        return weight
    quantized = quantize(weight, f"int{bits}")
    return with_flat_scales(quantized) if ops and ops.prefers_flat_scales else quantized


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
        # Rounding these to 8 bits, as the native kernels may, changes none of them.
        self.x = torch.randint(-127, 128, (len(rows), inputs)) / 64
        self.x[:, ::16] = 127 / 64

    def batch_of(self, tokens):
        rows = self.batch.rows[tokens]
        return Batch(rows, rows, rows, self.batch.adapters)

    def pack_base(self, ops):
        return ops.pack(rounded(self.weight, self.bits, ops), self.bias, self.activation)

    def expected(self):
        reference = ReferenceOps()
        adapted = reference.pack_lora(self.pack_base(reference), self.updates)
        return reference.linear(self.x, adapted, self.batch)


def random_sampling_inputs(pick, count, vocab_size):
    """Return the arguments of `Ops.sample`, with extreme settings and a third of tokens banned."""
    table = SamplingTable(
        temperature=torch.tensor(pick.choices([0, 0.01, 0.7, 1, 5], k=count)).float(),
        top_p=torch.tensor(pick.choices([1, 1, 0.9, 0.3, 1e-9], k=count)).float(),
        min_p=torch.tensor(pick.choices([0, 0, 0.05, 1], k=count)).float(),
        top_k=ints(pick.choices([0, 0, 1, 40, 10**6], k=count)),
        seed=torch.randint(-(2**63), 2**63 - 1, (count,)),
    )
    logits = torch.randn(count, vocab_size) * 3
    logits[:, 1::3] = -torch.inf
    rows = torch.randperm(count).int()
    positions = torch.randint(9999, (count,)).int()
    return logits, table, rows, positions


def two_steps(cuts, lengths):
    """Return two batches: each request's tokens before its cut, and then the rest of them."""
    batches = []
    for starts, ends in ([0] * len(cuts), cuts), (cuts, lengths):
        rows = []
        positions = []
        for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
            rows += [row] * (end - start)
            positions += range(start, end)
        batches.append(Batch(token_ids=ints(rows), positions=ints(positions), rows=ints(rows)))
    return batches


def unwritten_cache(ops, layer, block_tables, block_size, dtype=torch.float32):
    """Return a cache full of NaN, so that reading a slot which was never written shows."""
    is_latent = bool(layer.latent_dim)
    shape = ops.kv_block_shape(layer.num_kv_heads, layer.head_dim, block_size, is_latent=is_latent)
    # Each block shares its page with another layer's.
    pages = torch.full((block_tables.numel(), 2, *shape), torch.nan, device=ops.device)
    return PagedCache(pages.to(dtype)[:, 1], block_tables.to(ops.device))


def split_qkv(qkv, layer):
    kv_width = layer.num_kv_heads * layer.head_dim
    q, k, v = qkv.split([layer.num_heads * layer.head_dim, kv_width, kv_width], dim=1)
    return q, k, None if layer.latent_dim else v
