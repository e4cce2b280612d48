"""Kernels in which each program works on one token: norms, activations and gates."""

import triton
import triton.language as tl

from tailrace_kernels.gpu.launch import wait_for_inputs


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def add_norm(
    x: tl.tensor,
    add: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    group_size: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Compute `Ops.norm`. Grid: (tokens, groups). `add` and `bias` may be None."""
    wait_for_inputs()
    token = tl.program_id(0).to(tl.int64)
    inside = tl.arange(0, BLOCK) < group_size
    columns = tl.program_id(1) * group_size + tl.arange(0, BLOCK)
    source = x + token * x_stride + columns
    offsets = token * tl.num_programs(1) * group_size + columns
    values = tl.load(source, inside, 0.0).to(tl.float32)
    if add is not None:
        total = (values + tl.load(add + offsets, inside, 0.0).to(tl.float32)).to(x.dtype.element_ty)
        tl.store(source, total, inside)
        values = total.to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / group_size, 0.0)
    scale = tl.rsqrt(tl.sum(values * values) / group_size + eps)
    values *= scale * tl.load(weight + columns, inside)
    if bias is not None:
        values += tl.load(bias + columns, inside)
    tl.store(out + offsets, values.to(out.dtype.element_ty), inside)


@triton.jit
def activate(
    x: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    NAME: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute the `Activation` of that name. Grid: (tokens, column blocks)."""
    wait_for_inputs()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    source = x + token * width * (1 + GATED) + columns
    values = tl.load(source, inside, 0.0).to(tl.float32)
    if NAME == "swiglu":
        values *= tl.sigmoid(values)
    elif NAME == "clamped_swiglu":
        values = tl.minimum(values, limit)
        values *= tl.sigmoid(alpha * values)
    elif NAME == "relu2":
        values *= tl.maximum(values, 0.0)
    else:
        values *= tl.sigmoid(1.59576912 * (values + 0.044715 * values * values * values))
    if GATED:
        up = tl.load(source + width, inside, 0.0).to(tl.float32)
        if NAME == "clamped_swiglu":
            up = tl.clamp(up, -limit, limit) + 1
        values *= up
    tl.store(out + token * width + columns, values.to(out.dtype.element_ty), inside)


@triton.jit
def pointwise(
    x: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    width: tl.tensor,
    constant: tl.tensor,
    FORMULA: tl.constexpr,
    Y_STEP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute `Ops.gate`, `scale` or `soft_cap`. Grid: (tokens, column blocks).

    `y` may be None. Y_STEP is 0 if its one column applies to all of those of `x`, and otherwise 1.
    """
    wait_for_inputs()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + token * x_stride + columns, inside, 0.0).to(tl.float32)
    other = tl.zeros([BLOCK], tl.float32)
    if y is not None:
        other = tl.load(y + token * y_stride + columns * Y_STEP, inside, 0.0).to(tl.float32)
    if FORMULA == "product":
        values *= other
    elif FORMULA == "sigmoid_gate":
        values *= tl.sigmoid(other)
    elif FORMULA == "silu_gate":
        values *= other * tl.sigmoid(other)
    elif FORMULA == "scaled_sum":
        values = (values + other) * constant
    else:
        values = constant * tanh(values / constant)
    tl.store(out + token * width + columns, values.to(out.dtype.element_ty), inside)
