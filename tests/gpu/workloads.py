"""Single ops on random data, with the reference's result and the least work that they can take.

The stages that check, time and tune the kernels all use these.
"""

from dataclasses import replace
from functools import cached_property, partial

import torch

from tailrace_kernels.chunks import find_work_lists
from tailrace_kernels.gpu.backend import TritonOps
from tailrace_kernels.ops import Batch, PagedCache
from tailrace_kernels.params import Attention, LoraUpdate, Norm, Recurrence, Rope, Routing
from tailrace_kernels.quantize import GROUP_SIZES
from tailrace_kernels.quantized_weight import join_rows
from tailrace_kernels.reference import ReferenceOps
from tests.kernels.cases import ints, rounded, split_qkv
from tests.kernels.formats import random_quantized
from tests.kernels.layer_cases import moved

BLOCK_SIZE = 16
# The attention layers of Llama 3, gpt-oss, Gemma 2, Gemma 4 and DeepSeek V3.
ATTENTION_LAYERS = {
    "128": Attention(32, 8, 128, 128**-0.5),
    "64": Attention(64, 8, 64, 64**-0.5, sliding_window=128, sinks=torch.linspace(-3, 3, 64)),
    "256": Attention(16, 8, 256, 256**-0.5, sliding_window=4096, soft_cap=5.0),
    "512": Attention(16, 2, 512, 512**-0.5, q_norm=Norm(torch.linspace(0.5, 1.5, 512), 1e-6)),
    "latent": Attention(128, 1, 576, 576**-0.5, latent_dim=512),
}


def attention_layer(target, kind):
    layer = ATTENTION_LAYERS[kind]
    if not target.is_tiny:
        return layer
    num_heads = 20 if layer.latent_dim else 6
    return replace(
        layer,
        num_heads=num_heads,
        num_kv_heads=min(2, layer.num_kv_heads),
        sliding_window=layer.sliding_window and 150,
        sinks=None if layer.sinks is None else layer.sinks[-num_heads:],
    )


def batch_of(chunks):
    """Each chunk is a start and a size, and has a row of its own."""
    rows = ints([row for row, (_, size) in enumerate(chunks) for _ in range(size)])
    positions = ints([start + index for start, size in chunks for index in range(size)])
    return Batch(rows, positions, rows)


def ready_for(ops, batch):
    """With its work lists made, an op on this batch does not wait for the device."""
    batch = moved(batch, ops.device)
    return replace(batch, work_lists=find_work_lists(batch.rows, batch.positions, batch.tentative))


def weight_bytes(count, dtype, bits):
    return count * (bits / 8 + 2 / GROUP_SIZES[f"int{bits}"] if bits else dtype.itemsize)


class Workload:
    """A subclass has `bind(ops)`, which returns a function that runs the op on that back end."""

    num_bytes = 0
    num_operations = 0

    def __init__(self, target, dtype):
        self.dtype = dtype
        self.randn = partial(torch.randn, dtype=dtype, device=target.device)

    @cached_property
    def expected(self):
        return self.bind(ReferenceOps())()

    def place(self, x, ops):
        return x.to(ops.device, ops.activation_dtype(self.dtype))


class AttentionWork(Workload):
    """The keys and values before each chunk are in the cache already, in shuffled blocks."""

    def __init__(self, target, dtype, layer, chunks, kv_dtype=None):
        super().__init__(target, dtype)
        self.chunks = chunks
        self.batch = batch_of(chunks)
        lengths = [start + size for start, size in chunks]
        rope_dim = layer.head_dim - (layer.latent_dim or 0)
        angles = torch.rand(max(lengths), rope_dim // 2) * 6
        # With so few bits RoPE's products are exact, so every back end rounds a key the same way.
        # In an fp8 cache, one key that is rounded the other way would be a large error.
        table = torch.cat([angles.cos(), angles.sin()], 1).bfloat16().float()
        self.layer = replace(layer, rope=Rope(table, rope_dim))

        counts = [-(-length // BLOCK_SIZE) for length in lengths]
        own_blocks = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
        self.tables = torch.nn.utils.rnn.pad_sequence(own_blocks, batch_first=True)
        block = 1 if layer.latent_dim else 2, layer.num_kv_heads, BLOCK_SIZE, layer.head_dim
        self.blocks = self.randn(sum(counts), *block).to(kv_dtype or dtype)
        width = (layer.num_heads + 2 * layer.num_kv_heads) * layer.head_dim
        self.qkv = self.randn(len(self.batch.rows), width)

        window = layer.sliding_window or max(lengths)
        num_keys = sum(min(start, window - 1) + size for start, size in chunks)
        num_pairs = int((self.batch.positions + 1).clamp(max=window).sum())
        self.num_bytes = num_keys * self.blocks[0].nbytes // BLOCK_SIZE
        self.num_operations = 2 * num_pairs * layer.num_heads * (layer.head_dim + layer.value_dim)

    def bind(self, ops):
        blocks = self.blocks
        if isinstance(ops, ReferenceOps):
            blocks = blocks.cpu().permute(0, 3, 1, 2, 4).clone()
        cache = PagedCache(blocks, self.tables.to(ops.device))
        q, k, v = split_qkv(self.place(self.qkv, ops), self.layer)
        layer = moved(self.layer, ops.device)
        return partial(ops.attention, q, k, v, layer, cache, ready_for(ops, self.batch))


class ProductWork(Workload):
    """With `ranks`, the tokens take turns at having no adapter and one of each rank."""

    def __init__(self, target, dtype, tokens, outputs, inputs, bits=None, ranks=()):
        super().__init__(target, dtype)
        self.x = self.randn(tokens, inputs)
        self.weight = self.randn(outputs, inputs) / inputs**0.5
        self.rounded = rounded(self.weight, bits, TritonOps)
        self.updates = [
            LoraUpdate(
                adapter,
                a=(self.randn(rank, inputs) / inputs**0.5).cpu(),
                b=(self.randn(outputs, rank) / rank**0.5).cpu(),
            )
            for adapter, rank in enumerate(ranks, start=1)
        ]
        adapters = torch.arange(1, tokens + 1, dtype=torch.int32) % (len(ranks) + 1)
        self.batch = replace(batch_of([(0, 1)] * tokens), adapters=adapters)
        self.num_bytes = weight_bytes(outputs * inputs, dtype, bits)
        self.num_operations = 2 * tokens * outputs * inputs

    def bind(self, ops):
        matrix = ops.pack_lora(ops.pack(self.rounded.to(ops.device)), self.updates)
        return partial(ops.linear, self.place(self.x, ops), matrix, moved(self.batch, ops.device))


class FormatWork(Workload):
    """A product with a matrix in one of the formats that checkpoints have."""

    def __init__(self, target, dtype, tokens, outputs, inputs, name):
        super().__init__(target, dtype)
        self.x = self.randn(tokens, inputs)
        distinct = random_quantized(name, min(outputs, 256), inputs, dtype).to(target.device)
        self.weight = join_rows([distinct] * (outputs // len(distinct)))
        self.num_bytes = self.weight.packed_bytes
        self.num_operations = 2 * tokens * outputs * inputs

    def bind(self, ops):
        return partial(ops.linear, self.place(self.x, ops), ops.pack(self.weight.to(ops.device)))


class ExpertWork(Workload):
    def __init__(self, target, dtype, tokens, experts, top_k, width, inner, bits=None):
        super().__init__(target, dtype)
        self.routing = Routing(top_k)
        self.x = self.randn(tokens, width)
        self.logits = torch.randn(tokens, experts)
        up = self.randn(experts, 2 * inner, width) / width**0.5
        down = self.randn(experts, width, inner) / inner**0.5
        self.up = [rounded(each, bits, TritonOps) for each in up]
        self.down = [rounded(each, bits, TritonOps) for each in down]
        num_used = len(self.logits.topk(top_k).indices.unique())
        self.num_bytes = weight_bytes(num_used * 3 * inner * width, dtype, bits)
        self.num_operations = 2 * tokens * top_k * 3 * inner * width

    def bind(self, ops):
        def stack(matrices, activation):
            return ops.stack([ops.pack(each.to(ops.device), None, activation) for each in matrices])

        x = self.place(self.x, ops)
        stacks = stack(self.up, "swiglu"), stack(self.down, "none")
        return partial(ops.experts, x, self.logits.to(ops.device), self.routing, *stacks)


class RecurrenceWork(Workload):
    """The heads of Qwen3.5's delta rule, or of Granite 4's Mamba2. Each run changes the states."""

    def __init__(self, target, dtype, chunks, *, is_delta):
        super().__init__(target, dtype)
        heads, key_heads, value_dim = (32, 16, 128) if is_delta else (48, 1, 64)
        if target.is_tiny:
            heads, key_heads, value_dim = 2, 1, 32
        self.is_delta = is_delta
        self.layer = Recurrence(
            heads,
            key_heads,
            key_dim=128,
            value_dim=value_dim,
            decay_rates=torch.logspace(-3, -0.5, heads),
            dt_bias=torch.randn(heads),
            skip=None if is_delta else torch.randn(heads),
        )
        self.batch = batch_of(chunks)
        self.widths = [key_heads * 128, key_heads * 128, heads * value_dim, heads, heads]
        self.x = self.randn(len(self.batch.rows), sum(self.widths))
        # Real keys are alike, which is what makes the delta rule's system hard.
        self.x[:, self.widths[0] : 2 * self.widths[0]] += 1
        self.states = self.randn(len(chunks), self.layer.state_size).float()
        self.num_bytes = 2 * self.states.nbytes + self.x.nbytes
        self.num_operations = (6 if is_delta else 4) * len(self.x) * self.layer.state_size

    def bind(self, ops):
        q, k, v, dt, beta = self.place(self.x, ops).split(self.widths, dim=1)
        beta = beta if self.is_delta else None
        states = self.states.to(ops.device, copy=True)
        layer = moved(self.layer, ops.device)
        return partial(ops.recurrence, q, k, v, dt, beta, layer, states, ready_for(ops, self.batch))
