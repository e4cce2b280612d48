"""Layers that keep a state of a fixed size for each request, instead of keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tailrace_engine.kv_cache.spec import StateSpec
from tailrace_engine.layers.linear import Linear, RowParallelLinear
from tailrace_engine.layers.norm import NormLayer
from tailrace_kernels.ops import Batch, Ops
from tailrace_kernels.params import Conv, Recurrence


@dataclass(frozen=True, kw_only=True)
class RecurrentMixer:
    """What the gated delta net and Mamba2 share. `conv` and `recurrence` have this rank's heads."""

    ops: Ops[Any]
    in_proj: Linear
    conv: Conv
    recurrence: Recurrence
    norm: NormLayer
    out_proj: RowParallelLinear

    @property
    def cache_spec(self) -> StateSpec:
        return StateSpec(self.recurrence.state_size + self.conv.state_size)

    @property
    def key_width(self) -> int:
        return self.recurrence.num_key_heads * self.recurrence.key_dim

    @property
    def value_width(self) -> int:
        return self.recurrence.num_heads * self.recurrence.value_dim

    @property
    def conv_width(self) -> int:
        return 2 * self.key_width + self.value_width

    def split_states(self, states: Tensor) -> Sequence[Tensor]:
        return torch.split(states, [self.recurrence.state_size, self.conv.state_size], dim=1)


class GatedDeltaNet(RecurrentMixer):
    def __call__(self, x: Tensor, states: Tensor, batch: Batch) -> Tensor:
        ops = self.ops
        num_heads = self.recurrence.num_heads
        recurrent_states, conv_states = self.split_states(states)
        widths = [self.conv_width, self.value_width, num_heads, num_heads]
        qkv, z, beta, dt = self.in_proj(x, batch).split(widths, dim=1)
        qkv = ops.conv(qkv, self.conv, conv_states, batch)
        q, k, v = qkv.split([self.key_width, self.key_width, self.value_width], dim=1)
        x = ops.recurrence(q, k, v, dt, beta, self.recurrence, recurrent_states, batch)
        with ops.skip_unneeded(batch.wanted):
            x = ops.gate(self.norm(x), z, "silu")
            return self.out_proj(x, batch)


class Mamba2(RecurrentMixer):
    def __call__(self, x: Tensor, states: Tensor, batch: Batch) -> Tensor:
        ops = self.ops
        recurrent_states, conv_states = self.split_states(states)
        widths = [self.value_width, self.conv_width, self.recurrence.num_heads]
        z, xbc, dt = self.in_proj(x, batch).split(widths, dim=1)
        xbc = ops.conv(xbc, self.conv, conv_states, batch)
        x, b, c = xbc.split([self.value_width, self.key_width, self.key_width], dim=1)
        x = ops.recurrence(c, b, x, dt, None, self.recurrence, recurrent_states, batch)
        with ops.skip_unneeded(batch.wanted):
            x = self.norm(ops.gate(x, z, "silu"))
            return self.out_proj(x, batch)


@dataclass(frozen=True, kw_only=True)
class ShortConv:
    """A convolution over the last few tokens, with a gate before it and one after it."""

    ops: Ops[Any]
    in_proj: Linear
    conv: Conv
    out_proj: RowParallelLinear

    @property
    def cache_spec(self) -> StateSpec:
        return StateSpec(self.conv.state_size)

    def __call__(self, x: Tensor, states: Tensor, batch: Batch) -> Tensor:
        ops = self.ops
        gate_before, gate_after, x = self.in_proj(x, batch).chunk(3, dim=1)
        x = ops.conv(ops.gate(x, gate_before, "none"), self.conv, states, batch)
        with ops.skip_unneeded(batch.wanted):
            return self.out_proj(ops.gate(x, gate_after, "none"), batch)
