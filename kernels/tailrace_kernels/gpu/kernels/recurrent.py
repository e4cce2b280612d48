"""The gated delta rule and Mamba2's scan, as `Recurrence` defines them.

A state is [head, key dim, value dim]. Both kernels have the grid (value blocks, heads, runs). A
program takes a run of one request's tokens from the host's work list, and keeps its columns of the
state in registers.
"""

import triton
import triton.language as tl

from tailrace_kernels.gpu import work_lists
from tailrace_kernels.gpu.launch import wait_for_inputs

FIRST_TOKEN = tl.constexpr(work_lists.FIRST_TOKEN)
ROW = tl.constexpr(work_lists.ROW)
START = tl.constexpr(work_lists.START)
SIZE = tl.constexpr(work_lists.SIZE)
NUM_KEPT = tl.constexpr(work_lists.NUM_KEPT)
RUN_WIDTH = tl.constexpr(work_lists.RUN_WIDTH)


@triton.jit
def load_state(
    states: tl.tensor,
    state_stride: tl.tensor,
    run: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the state before a run at key dims `i` and value dims `j`, its addresses and mask."""
    row_state = states + tl.load(run + ROW).to(tl.int64) * state_stride
    stored = row_state + (tl.program_id(1) * KEY_DIM + i) * VALUE_DIM + j
    in_state = (i < KEY_DIM) & (j < VALUE_DIM)
    rows_to_load = tl.where(tl.load(run + START) > 0, KEY_DIM, 0)  # a request starts from zeros
    return tl.load(stored, in_state & (i < rows_to_load), 0.0), stored, in_state


@triton.jit
def step_size(raw: tl.tensor, min_step: tl.tensor, max_step: tl.tensor) -> tl.tensor:
    softplus = tl.where(raw > 20, raw, tl.log(1 + tl.exp(raw)))
    return tl.minimum(tl.maximum(softplus, min_step), max_step)


@triton.jit
def diagonal(square: tl.tensor) -> tl.tensor:
    """Return it as a row."""
    index = tl.arange(0, square.shape[0])
    return tl.sum(tl.where(index[:, None] == index[None, :], square, 0.0), 0)[None, :]


@triton.jit
def invert_unit_triangle(triangle: tl.tensor) -> tl.tensor:
    """Return the inverse of the identity plus `triangle`, which has zeros on its diagonal.

    It inverts blocks on the diagonal, and doubles their size in each round. A power series would
    take as many products, but its terms grow large when keys are alike.
    """
    SIDE: tl.constexpr = triangle.shape[0]
    row = tl.arange(0, SIDE)[:, None]
    column = tl.arange(0, SIDE)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -triangle, 0.0))
    for level in tl.static_range(1, SIDE.value.bit_length() - 1):
        joins_blocks = tl.where((row ^ column) >> level == 1, triangle, 0.0)
        inverse -= tl.dot(tl.dot(inverse, joins_blocks), inverse)
    return inverse


@triton.jit
def stepwise_recurrence(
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
    runs: tl.tensor,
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
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Take one token at a time, so that chunking changes no bit."""
    wait_for_inputs()
    tl.static_assert(BLOCK_T == 1)
    run = runs + tl.program_id(2) * RUN_WIDTH
    if tl.load(run + SIZE) == 0:
        return
    head = tl.program_id(1)
    i = tl.arange(0, BLOCK_K)
    j = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    key_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + i
    value_columns = head * VALUE_DIM + j
    state, stored, in_state = load_state(
        states, state_stride, run, i[:, None], j[None, :], KEY_DIM, VALUE_DIM
    )
    decay_rate = tl.load(decay_rates + head)
    bias = tl.load(dt_bias + head)
    first_token = tl.load(run + FIRST_TOKEN).to(tl.int64)
    num_kept = tl.load(run + NUM_KEPT)

    for index in range(tl.load(run + SIZE)):
        token = first_token + index
        query = tl.load(q + token * q_stride + key_columns, i < KEY_DIM, 0.0).to(tl.float32)
        key = tl.load(k + token * k_stride + key_columns, i < KEY_DIM, 0.0).to(tl.float32)
        value = tl.load(v + token * v_stride + value_columns, j < VALUE_DIM, 0.0).to(tl.float32)
        raw_step = tl.load(dt + token * dt_stride + head).to(tl.float32) + bias
        step = step_size(raw_step, min_step, max_step)
        state *= tl.exp(-decay_rate * step)
        if beta is not None:
            query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            strength = tl.sigmoid(tl.load(beta + token * beta_stride + head).to(tl.float32))
            update = strength * (value - tl.sum(key[:, None] * state, 0))
        else:
            update = step * value
        state = tl.fma(key[:, None], update[None, :], state)
        result = tl.sum(query[:, None] * state, 0)
        if skip is not None:
            result += tl.load(skip + head) * value
        target = out + token * HEADS * VALUE_DIM + value_columns
        tl.store(target, result.to(out.dtype.element_ty), j < VALUE_DIM)
        if index == num_kept - 1:
            tl.store(stored, state, in_state)


@triton.jit
def tiled_recurrence(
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
    runs: tl.tensor,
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
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Take BLOCK_T tokens at a time, on tensor cores. The state is stored after the whole run.

    Token t adds outer(k[t], update[t]) to the state. So its output is q[t] times the state before
    the tile, plus (q[t] . k[s]) * update[s] for each s up to t, with each term decayed to t. Under
    the delta rule an update depends on the earlier ones, which makes a triangular system.

    The state, the updates and the results have a row for each value dim. Products round them to
    bfloat16 in any model, because a state might overflow float16.
    """
    wait_for_inputs()
    run = runs + tl.program_id(2) * RUN_WIDTH
    size = tl.load(run + SIZE)
    if size == 0:
        return
    head = tl.program_id(1)
    t = tl.arange(0, BLOCK_T)
    i = tl.arange(0, BLOCK_K)[None, :]
    j = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    key_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + i
    value_columns = head * VALUE_DIM + j
    state, stored, in_state = load_state(states, state_stride, run, i, j, KEY_DIM, VALUE_DIM)
    decay_rate = tl.load(decay_rates + head)
    bias = tl.load(dt_bias + head)
    first_token = tl.load(run + FIRST_TOKEN).to(tl.int64)
    age = t[None, :] - t[:, None]  # of a row's token, as a column's token sees it

    for base in range(0, size, BLOCK_T):
        token = first_token + base + t
        in_run = base + t < size
        in_keys = in_run[:, None] & (i < KEY_DIM)
        in_values = in_run[None, :] & (j < VALUE_DIM)
        queries = tl.load(q + token[:, None] * q_stride + key_columns, in_keys, 0.0).to(tl.bfloat16)
        keys = tl.load(k + token[:, None] * k_stride + key_columns, in_keys, 0.0).to(tl.bfloat16)
        values = tl.load(v + token[None, :] * v_stride + value_columns, in_values, 0.0)
        raw_steps = tl.load(dt + token * dt_stride + head, in_run, 0.0).to(tl.float32) + bias
        steps = tl.where(in_run, step_size(raw_steps, min_step, max_step), 0.0)

        log_decays = tl.cumsum(-decay_rate * steps, 0)  # since the tile began
        whole_log_decay = tl.min(log_decays)
        state_decays = tl.exp(log_decays)[None, :]
        decays = tl.exp(tl.where(age >= 0, log_decays[None, :] - log_decays[:, None], -1e30))
        rounded_state = state.to(tl.bfloat16)
        if beta is not None:
            # Keys and queries stay as they are. The factors that give them their length are
            # applied to the updates and to the results, which rounds less.
            products = tl.dot(keys, tl.trans(keys))
            key_scales = tl.rsqrt(diagonal(products) + 1e-6)
            raw_strengths = tl.load(beta + token * beta_stride + head, in_run, 0.0)
            strengths = tl.sigmoid(raw_strengths.to(tl.float32))[None, :] * key_scales
            recalled = tl.dot(rounded_state, tl.trans(keys)) * state_decays * key_scales
            overlaps = tl.where(age > 0, products * decays * strengths * key_scales, 0.0)
            updates = tl.dot((values - recalled) * strengths, invert_unit_triangle(overlaps))
        else:
            updates = steps[None, :] * values

        weights = tl.dot(keys, tl.trans(queries)) * decays
        results = tl.dot(rounded_state, tl.trans(queries)) * state_decays
        results = tl.dot(updates.to(tl.bfloat16), weights.to(tl.bfloat16), results)
        if beta is not None:
            results *= tl.rsqrt((diagonal(tl.dot(queries, tl.trans(queries))) + 1e-6) * KEY_DIM)
        if skip is not None:
            results += tl.load(skip + head) * values
        target = out + token[None, :] * HEADS * VALUE_DIM + value_columns
        tl.store(target, results.to(out.dtype.element_ty), in_values)
        updates *= tl.exp(whole_log_decay - log_decays)[None, :]
        state = tl.dot(updates.to(tl.bfloat16), keys, state * tl.exp(whole_log_decay))
    tl.store(stored, state, in_state)
