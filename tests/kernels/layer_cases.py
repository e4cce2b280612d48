"""Seeded inputs for the ops of whole layers. Each case can run on any back end."""

import random
from dataclasses import fields, is_dataclass, replace

import torch

from tailrace_kernels.ops import Batch
from tailrace_kernels.params import (
    Attention,
    ClampedSwiglu,
    Conv,
    Norm,
    Recurrence,
    Rope,
    Routing,
    is_gated,
)
from tests.kernels.cases import ints, rounded, split_qkv, two_steps, unwritten_cache

ACTIVATIONS = ["swiglu", "gelu", "none", "relu2", "geglu", ClampedSwiglu(alpha=1.7, limit=0.8)]


def moved(value, device):
    """Move a tensor, or all the tensors in a dataclass, to `device`."""
    if is_dataclass(value):
        changes = {field.name: moved(getattr(value, field.name), device) for field in fields(value)}
        return replace(value, **changes)
    return value.to(device) if torch.is_tensor(value) else value


def as_input(x, ops, dtype):
    return x.to(ops.device, ops.activation_dtype(dtype), copy=True)


def in_order(outputs):
    return torch.stack([outputs[token] for token in sorted(outputs)])


def by_token(batch, out):
    tokens = zip(batch.rows.tolist(), batch.positions.tolist(), strict=True)
    return zip(tokens, out.clone(), strict=True)


class AttentionCase:
    """Six requests in shuffled blocks, with lengths on both sides of block and span boundaries."""

    LENGTHS = (1, 16, 17, 63, 65, 140)
    # Seeds take these in turn. `angles` is the share of `rope_dim` that RoPE rotates.
    KINDS = (
        {"head_dim": 64},
        {"head_dim": 12, "rope_dim": 12, "norms": "qk", "has_sinks": True},
        {"head_dim": 128, "rope_dim": 32, "norms": "qk", "soft_cap": 1.5},
        {"head_dim": 80, "rope_dim": 80, "angles": 0.25, "norms": "qkv", "shares": True},
        {"head_dim": 256, "rope_dim": 256, "has_sinks": True},
        {"head_dim": 50, "rope_dim": 10, "norms": "k", "latent_dim": 40, "group": 70},
        {"head_dim": 576, "rope_dim": 64, "norms": "k", "latent_dim": 512, "group": 3},
    )

    def __init__(self, dtype, seed, kv_dtype=None, lengths=LENGTHS):
        pick = random.Random(seed)
        kind = self.KINDS[seed % len(self.KINDS)]
        head_dim = kind["head_dim"]
        latent_dim = kind.get("latent_dim")
        num_kv_heads = 1 if latent_dim else pick.choice([1, 2])
        group = kind.get("group") or pick.choice([1, 3, 4, 7])
        rope = None
        if "rope_dim" in kind:
            angles = torch.rand(200, int(kind["rope_dim"] * kind.get("angles", 1)) // 2) * 6
            rope = Rope(torch.cat([angles.cos(), angles.sin()], 1), kind["rope_dim"])
        norms = {
            f"{name}_norm": Norm(torch.rand(latent_dim or head_dim) + 0.5, 1e-6)
            for name in kind.get("norms", "")
        }
        self.layer = Attention(
            num_heads=num_kv_heads * group,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            sliding_window=pick.choice([None, None, 1, 16, 70]),
            rope=rope,
            soft_cap=kind.get("soft_cap"),
            sinks=torch.randn(num_kv_heads * group) * 2 if "has_sinks" in kind else None,
            latent_dim=latent_dim,
            **norms,
        )
        self.shares = "shares" in kind
        self.lengths = lengths
        self.dtype = dtype
        self.kv_dtype = kv_dtype or dtype
        self.block_size = pick.choice([8, 16, 32])
        self.block_tables = torch.randperm(6 * 18, dtype=torch.int32).view(6, 18)
        self.qkv = torch.randn(6, 140, (group + 2) * num_kv_heads * head_dim).to(dtype)
        self.random_cuts = [pick.randrange(length) for length in self.lengths]
        self.decode_cuts = [length - 1 for length in self.lengths]

    def run(self, ops, cuts):
        """Return every token's output, computed in two steps that split each request at its cut."""
        layer = moved(self.layer, ops.device)
        cache = unwritten_cache(ops, layer, self.block_tables, self.block_size, self.kv_dtype)
        outputs = {}
        for batch in two_steps(cuts, self.lengths):
            qkv = self.qkv[batch.rows, batch.positions]
            on_device = moved(self.with_images(batch), ops.device)
            q, k, v = split_qkv(as_input(qkv, ops, self.dtype), layer)
            out = ops.attention(q, k, k if self.shares else v, layer, cache, on_device)
            if self.shares:  # K was V, and now another layer reads their cache
                q, _, _ = split_qkv(as_input(-qkv, ops, self.dtype), layer)
                out = ops.attention(q, None, None, layer, cache, on_device)
            outputs.update(by_token(batch, out))
        return in_order(outputs)

    def with_images(self, batch):
        return batch


class ImageAttentionCase(AttentionCase):
    """Each request has two images that no cut divides, and any offsets for mRoPE."""

    def __init__(self, dtype, seed, lengths=AttentionCase.LENGTHS):
        super().__init__(dtype, seed + 1, lengths=lengths)
        pick = random.Random(seed)
        rope = self.layer.rope
        axes = ints(pick.choices(range(3), k=rope.num_angles))
        self.layer = replace(
            self.layer,
            rope=replace(rope, axes=axes),
            image_attention=["ahead", "whole"][seed % 2],
            sliding_window=[None, 5, 9, 33][seed % 4],
        )
        self.offsets = torch.randint(0, 50, (6, 140, 3), dtype=torch.int32)
        self.ahead = torch.zeros(6, 140, dtype=torch.int32)
        self.behind = torch.zeros(6, 140, dtype=torch.int32)
        for row, (cut, length) in enumerate(zip(self.random_cuts, lengths, strict=True)):
            for start, stop in (min(cut, 2), cut), (cut, length - 1):
                self.behind[row, start:stop] = torch.arange(stop - start)
                self.ahead[row, start:stop] = torch.arange(stop - start).flip(0)

    def with_images(self, batch):
        tokens = batch.rows, batch.positions
        return replace(
            batch,
            rope_offsets=self.offsets[tokens],
            num_ahead=self.ahead[tokens],
            num_behind=self.behind[tokens],
        )


class RecurrentCase:
    """A convolution and then a recurrence. Odd seeds have the delta rule, and even ones Mamba2."""

    LENGTHS = (1, 2, 5, 23)

    def __init__(self, dtype, seed):
        pick = random.Random(seed)
        self.is_delta = bool(seed % 2)
        num_key_heads = pick.choice([1, 2])
        num_heads = num_key_heads * pick.choice([1, 3])
        key_dim = pick.choice([5, 16, 40])
        value_dim = pick.choice([7, 32, 45])
        self.layer = Recurrence(
            num_heads,
            num_key_heads,
            key_dim,
            value_dim,
            decay_rates=torch.rand(num_heads) / 2,
            dt_bias=torch.randn(num_heads),
            skip=None if self.is_delta else torch.randn(num_heads),
            step_limits=(0.0, torch.inf) if self.is_delta else (0.2, 1.1),
        )
        self.widths = [num_key_heads * key_dim] * 2 + [num_heads * value_dim]
        channels = sum(self.widths)
        bias = None if self.is_delta else torch.randn(channels) / 3
        self.conv = Conv(torch.randn(2 + seed % 3, channels) / 3, bias, has_silu=seed % 4 < 3)
        self.dtype = dtype
        self.x = torch.randn(len(self.LENGTHS) + 1, 40, channels + 2 * num_heads).to(dtype)

    def batches(self, chunk, num_drafts):
        """After each chunk come wrong drafts, and at the end two tokens of padding."""
        for start in range(0, max(self.LENGTHS), chunk):
            tokens = []
            for row, length in enumerate(self.LENGTHS):
                end = min(length, start + chunk)
                if end > start:
                    tokens += [(row, at, at >= end) for at in range(start, end + num_drafts)]
            tokens += [(len(self.LENGTHS), 0, True)] * 2
            rows, positions, tentative = (ints(each) for each in zip(*tokens, strict=True))
            yield Batch(rows, positions, rows, tentative=tentative)

    def run(self, ops, chunk, num_drafts=0):
        layer = moved(self.layer, ops.device)
        conv = moved(self.conv, ops.device)
        sizes = [layer.state_size, conv.state_size]
        states = torch.full((len(self.LENGTHS), sum(sizes)), torch.nan, device=ops.device)
        recurrent_states, conv_states = states.split(sizes, dim=1)
        outputs = {}
        for batch in self.batches(chunk, num_drafts):
            x = self.x[batch.rows, batch.positions] * (1 - 2 * batch.tentative[:, None])
            x = as_input(x, ops, self.dtype)
            qkv, dt, beta = x.split([sum(self.widths), layer.num_heads, layer.num_heads], dim=1)
            on_device = moved(batch, ops.device)
            q, k, v = ops.conv(qkv, conv, conv_states, on_device).split(self.widths, dim=1)
            beta = beta if self.is_delta else None
            out = ops.recurrence(q, k, v, dt, beta, layer, recurrent_states, on_device)
            assert out.isfinite().all()
            results = zip(by_token(batch, out), batch.tentative, strict=True)
            outputs.update(result for result, is_tentative in results if not is_tentative)
        return in_order(outputs)


class ExpertCase:
    """The router's logits are whole numbers, so many of them tie."""

    NUM_EXPERTS = 12

    def __init__(self, dtype, seed, tokens=41):
        count = self.NUM_EXPERTS
        self.routing = [
            Routing(3),
            Routing(1, renormalizes=False),
            Routing(4, scales=torch.rand(count) + 0.5),
            Routing(3, "sigmoid", bias=torch.randn(count) / 3, num_groups=4, top_groups=2),
            Routing(count, "sigmoid", renormalizes=False),
        ][seed % 5]
        self.activation = ACTIVATIONS[seed % len(ACTIVATIONS)]
        self.bits = [None, 8, None, 4][seed % 4]
        self.dtype = dtype
        width = 70
        inner = 45
        up_rows = 2 * inner if is_gated(self.activation) else inner
        self.up = (torch.randn(count, up_rows, width) / width**0.5).to(dtype)
        self.down = (torch.randn(count, width, inner) / inner**0.5 / 2).to(dtype)
        self.biases = (torch.randn(count, up_rows) / 2).to(dtype) if seed % 2 else [None] * count
        self.x = torch.randn(tokens, width).to(dtype)
        self.logits = torch.randint(-3, 3, (tokens, count)).float()

    def run(self, ops, tokens=slice(None)):
        pairs = zip(self.up, self.biases, strict=True)
        up = ops.stack(
            [ops.pack(rounded(each, self.bits, ops), bias, self.activation) for each, bias in pairs]
        )
        down = ops.stack([ops.pack(rounded(each, self.bits, ops)) for each in self.down])
        x = as_input(self.x[tokens], ops, self.dtype)
        logits = self.logits[tokens].to(ops.device, copy=True)
        return ops.experts(x, logits, moved(self.routing, ops.device), up, down).clone()


class SmallOpsCase:
    """Every small op, on inputs that are slices of a wider matrix."""

    def __init__(self, dtype, seed):
        self.width = 3 * random.Random(seed).choice([1, 16, 23, 350])
        self.dtype = dtype
        self.x = torch.randn(5, 2 * self.width + 1).to(dtype)
        self.norm = Norm(torch.randn(self.width), 1e-5, group_size=self.width // 3)
        self.heads = (torch.randn(3, 21, self.width // 3) / self.width**0.5).to(dtype)

    def run(self, ops):
        x, y, column = as_input(self.x, ops, self.dtype).split(self.width, dim=1)
        results = [
            *(ops.gate(x, y, activation) for activation in ("none", "sigmoid", "silu")),
            ops.gate(x, column, "sigmoid"),
            ops.scale(x, 1.7),
            ops.scale(x, 0.3, add=y),
            ops.soft_cap(x, 0.9),
            ops.norm(y, moved(self.norm, ops.device)),
            ops.linear_per_head(x.contiguous(), ops.stack([ops.pack(each) for each in self.heads])),
        ]
        return torch.cat(results, dim=1)
