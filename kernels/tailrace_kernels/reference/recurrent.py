"""The ops that carry a state from one token to the next."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.ops import Batch
from tailrace_kernels.params import Conv, Recurrence

# It takes a token's index and the state before it, and returns its output and the state after it.
Step = Callable[[int, Tensor], tuple[Tensor, Tensor]]


def scan(step: Step, shape: tuple[int, ...], states: Tensor, batch: Batch) -> Tensor:
    """Run `step` over the batch's tokens in order, and load and store each request's state."""
    rows = batch.rows.tolist()
    zeros = torch.zeros(shape)
    state = zeros
    outputs = []
    for token, row in enumerate(rows):
        if batch.positions[token] == 0:
            state = zeros
        elif token == 0 or rows[token - 1] != row:
            state = states[row, : zeros.numel()].view(shape)
        output, state = step(token, state)
        outputs.append(output.flatten())
        if batch.tentative is None or not batch.tentative[token]:
            states[row, : zeros.numel()] = state.flatten()
    return torch.stack(outputs)


def conv(x: Tensor, layer: Conv, states: Tensor, batch: Batch) -> Tensor:
    def step(token: int, earlier_inputs: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([earlier_inputs, x[token, None]])
        return (inputs * layer.weight).sum(0), inputs[1:]

    taps, channels = layer.weight.shape
    out = scan(step, (taps - 1, channels), states, batch)
    if layer.bias is not None:
        out += layer.bias
    return functional.silu(out) if layer.has_silu else out


def recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    beta: Tensor | None,
    layer: Recurrence,
    states: Tensor,
    batch: Batch,
) -> Tensor:
    # Each token's q, k and v become [head, 1, dim], and each of its scalars [head, 1, 1].
    group = layer.num_heads // layer.num_key_heads
    q = q.unflatten(1, (-1, 1, layer.key_dim)).repeat_interleave(group, dim=1)
    k = k.unflatten(1, (-1, 1, layer.key_dim)).repeat_interleave(group, dim=1)
    v = v.unflatten(1, (-1, 1, layer.value_dim))
    steps = functional.softplus(dt + layer.dt_bias).clamp(*layer.step_limits)
    decays = torch.exp(-layer.decay_rates * steps)[..., None, None]
    strengths = (steps if beta is None else beta.sigmoid())[..., None, None]
    if beta is not None:
        q = unit_length(q) * layer.key_dim**-0.5
        k = unit_length(k)

    def step(token: int, state: Tensor) -> tuple[Tensor, Tensor]:
        state = decays[token] * state
        update = v[token] if beta is None else v[token] - k[token] @ state
        state = state + k[token].mT * strengths[token] * update
        return q[token] @ state, state

    out = scan(step, (layer.num_heads, layer.key_dim, layer.value_dim), states, batch)
    if layer.skip is not None:
        out += (layer.skip[:, None, None] * v).flatten(1)
    return out


def unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
