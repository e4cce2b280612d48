"""The kernels that carry a state from one token to the next.

A request's tokens are adjacent, so a program finds their ends from `rows` and `positions`. Each
token of padding is a request of its own, which starts at position 0 and stores nothing.
"""

import triton
import triton.language as tl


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


@triton.jit(do_not_specialize=["tokens"])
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


@triton.jit(do_not_specialize=["tokens"])
def recurrence(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    dt: tl.tensor,
    beta: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    decay_rates: tl.tensor,
    dt_bias: tl.tensor,
    skip: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    tentative: tl.tensor,
    tokens: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    dt_stride: tl.tensor,
    beta_stride: tl.tensor,
    state_stride: tl.tensor,
    min_step: tl.tensor,
    max_step: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Grid: (tokens, heads, value blocks). A state is [head, key dim, value dim].

    The program of a request's first token takes all of its tokens, one at a time, so chunking
    changes no bit. The other tokens' programs return at once.
    """
    token = tl.program_id(0).to(tl.int64)
    if continues(rows, positions, token, tokens):
        return
    head = tl.program_id(1)
    i = tl.arange(0, BLOCK_K)
    j = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    key_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + i
    value_columns = head * VALUE_DIM + j
    row_state = states + tl.load(rows + token).to(tl.int64) * state_stride
    stored = row_state + (head * KEY_DIM + i[:, None]) * VALUE_DIM + j[None, :]
    in_state = (i[:, None] < KEY_DIM) & (j[None, :] < VALUE_DIM)
    state = tl.zeros([BLOCK_K, BLOCK_V], tl.float32)
    if tl.load(positions + token) > 0:
        state = tl.load(stored, in_state, 0.0)
    decay_rate = tl.load(decay_rates + head)
    bias = tl.load(dt_bias + head)

    has_more = token < tokens
    while has_more:
        query = tl.load(q + token * q_stride + key_columns, i < KEY_DIM, 0.0).to(tl.float32)
        key = tl.load(k + token * k_stride + key_columns, i < KEY_DIM, 0.0).to(tl.float32)
        value = tl.load(v + token * v_stride + value_columns, j < VALUE_DIM, 0.0).to(tl.float32)
        raw_step = tl.load(dt + token * dt_stride + head).to(tl.float32) + bias
        step = tl.where(raw_step > 20, raw_step, tl.log(1 + tl.exp(raw_step)))
        step = tl.minimum(tl.maximum(step, min_step), max_step)
        state *= tl.exp(-decay_rate * step)
        if beta is not None:
            query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            strength = tl.sigmoid(tl.load(beta + token * beta_stride + head).to(tl.float32))
            update = strength * (value - tl.sum(key[:, None] * state, 0))
        else:
            update = step * value
        state += key[:, None] * update[None, :]
        result = tl.sum(query[:, None] * state, 0)
        if skip is not None:
            result += tl.load(skip + head) * value
        target = out + token * HEADS * VALUE_DIM + value_columns
        tl.store(target, result.to(out.dtype.element_ty), j < VALUE_DIM)
        if is_last_kept(rows, positions, tentative, token, tokens):
            tl.store(stored, state, in_state)
        token += 1
        has_more = continues(rows, positions, token, tokens)
