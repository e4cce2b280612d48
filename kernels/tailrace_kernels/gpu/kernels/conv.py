"""A causal convolution, whose state is a request's last few inputs.

A request's tokens are adjacent, so a program finds their ends from `rows` and `positions`. Each
token of padding is a request of its own, which starts at position 0 and stores nothing.
"""

import triton
import triton.language as tl

from tailrace_kernels.gpu.launch import wait_for_inputs


@triton.jit
def continues(
    rows: tl.tensor, positions: tl.tensor, token: tl.tensor, tokens: tl.tensor
) -> tl.tensor:
    """Whether a token is in the batch, right after an earlier token of its request."""
    inside = (token > 0) & (token < tokens)
    same_row = tl.load(rows + token, inside, -1) == tl.load(rows + token - 1, inside, -2)
    return same_row & (tl.load(positions + token, inside, 0) > 0)


@triton.jit
def is_last_kept(
    rows: tl.tensor,
    positions: tl.tensor,
    tentative: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
) -> tl.tensor:
    """Whether a request's state must be stored after this token."""
    has_next = continues(rows, positions, token + 1, tokens)
    is_last = ~has_next
    if tentative is not None:
        next_is_tentative = tl.load(tentative + token + 1, has_next, 1) != 0
        is_last = next_is_tentative & (tl.load(tentative + token) == 0)
    return is_last


@triton.jit(
    do_not_specialize=["tokens"], do_not_specialize_on_alignment=["positions", "rows", "tentative"]
)
def conv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    tentative: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    state_stride: tl.tensor,
    channels: tl.tensor,
    PAST: tl.constexpr,
    HAS_SILU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (tokens, channel blocks). A state is a request's last PAST inputs.

    Many programs read a state. So a second launch, with `out` as None, stores the new ones.
    """
    wait_for_inputs()
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < channels
    if out is None and not is_last_kept(rows, positions, tentative, token, tokens):
        return
    row = tl.load(rows + token).to(tl.int64)
    position = tl.load(positions + token)
    state = states + row * state_stride + channel
    in_batch = 0  # how many of the PAST earlier tokens are in this batch
    for back in tl.static_range(1, PAST + 1):
        earlier_row = tl.load(rows + token - back, (token >= back) & (position >= back), -1)
        in_batch += (earlier_row == row).to(tl.int32)

    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(PAST + 1):
        age = PAST - tap
        in_x = channel < tl.where(age <= in_batch, channels, 0)
        in_state = channel < tl.where((age > in_batch) & (age <= position), channels, 0)
        value = tl.load(x + (token - age) * x_stride + channel, in_x, 0.0)
        value = value.to(tl.float32) + tl.load(state + (tap + in_batch) * channels, in_state, 0.0)
        if out is not None:
            total += value * tl.load(weight + tap * channels + channel, inside, 0.0)
        elif tap > 0:
            # An old input only moves to an earlier place, so none is overwritten before it is read.
            tl.store(state + (tap - 1) * channels, value, inside)
    if out is not None:
        if bias is not None:
            total += tl.load(bias + channel, inside, 0.0)
        if HAS_SILU:
            total *= tl.sigmoid(total)
        tl.store(out + token * channels + channel, total.to(out.dtype.element_ty), inside)
