"""LoRA in two kernels: `lora_shrink` computes A x, and `lora_expand` adds B (A x) to the output.

Both have the grid (token blocks, column blocks, adapters). A program ends at once if none of its
tokens uses its adapter. The tiles have one shape, so a token's bits do not depend on the batch.

`a` is [sum of ranks, inputs] and `b` is [sum of ranks, outputs]. A row of `table` holds an
adapter's number, its first row in `a` and `b`, and its rank. `shrunk` is [tokens, max_rank].
Every rank is a multiple of 16.
"""

import triton
import triton.language as tl

from tailrace_kernels.gpu.launch import wait_for_inputs


@triton.jit
def tokens_of_adapter(
    rows: tl.tensor,
    adapter_of_row: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the program's tokens, which of them use its adapter, and its first row and rank."""
    entry = table + 3 * tl.program_id(2)
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    row = tl.load(rows + token, token < tokens, 0)
    adapter = tl.load(adapter_of_row + row, token < tokens, 0)
    is_own = adapter == tl.load(entry)
    rank = tl.multiple_of(tl.load(entry + 2), 16)
    return token[:, None], is_own[:, None], tl.load(entry + 1).to(tl.int64), rank


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["rows", "adapter_of_row"])
def lora_shrink(
    x: tl.tensor,
    a: tl.tensor,
    shrunk: tl.tensor,
    rows: tl.tensor,
    adapter_of_row: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    inputs: tl.tensor,
    max_rank: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, is_own, start, rank = tokens_of_adapter(rows, adapter_of_row, table, tokens, BLOCK_M)
    if (tl.max(is_own.to(tl.int32)) == 0) | (tl.program_id(1) * BLOCK_R >= rank):
        return
    r = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)
    sums = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
    for step in range(tl.cdiv(inputs, BLOCK_K)):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        x_tile = tl.load(x + token * inputs + k, is_own & (k < inputs), 0.0)
        a_rows = a + (start + r[:, None]) * inputs
        a_tile = tl.load(a_rows + k, (r[:, None] < rank) & (k < inputs), 0.0)
        sums = tl.dot(x_tile, tl.trans(a_tile), sums, input_precision="ieee")
    target = shrunk + token * max_rank + r[None, :]
    tl.store(target, sums.to(shrunk.dtype.element_ty), is_own & (r[None, :] < rank))


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["rows", "adapter_of_row"])
def lora_expand(
    shrunk: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    adapter_of_row: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    max_rank: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, is_own, start, rank = tokens_of_adapter(rows, adapter_of_row, table, tokens, BLOCK_M)
    if tl.max(is_own.to(tl.int32)) == 0:
        return
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range(tl.cdiv(rank, BLOCK_R)):
        r = step * BLOCK_R + tl.arange(0, BLOCK_R)
        source = shrunk + token * max_rank + r[None, :]
        shrunk_tile = tl.load(source, is_own & (r[None, :] < rank), 0.0)
        b_rows = b + (start + r[:, None]) * outputs
        b_tile = tl.load(b_rows + n, (r[:, None] < rank) & (n < outputs), 0.0)
        sums = tl.dot(shrunk_tile, b_tile, sums, input_precision="ieee")
    target = out + token * outputs + n
    inside = is_own & (n < outputs)
    sums += tl.load(target, inside, 0.0).to(tl.float32)
    tl.store(target, sums.to(out.dtype.element_ty), inside)
