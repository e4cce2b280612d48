"""Other people's kernels, on the same workloads as ours. Each returns a function to time."""

from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from tailrace_kernels.gpu.libraries import LIBRARIES
from tailrace_kernels.ops import BackendError
from tailrace_kernels.quantize import GROUP_SIZES
from tests.gpu.target import FP8, SkippedError

INNER_K_TILES = 8


def library_attention(name, target, work):
    run = work.bind(target.library_ops(name))
    try:
        run()
    except BackendError as error:
        raise SkippedError(str(error)) from error
    return run


def unpaged_attention(target, work):
    """torch's SDPA needs no block table, and does no RoPE and no write to a cache."""
    layer = work.layer
    start, size = work.chunks[0]
    q = work.randn(len(work.chunks), layer.num_heads, size, layer.head_dim)
    k, v = work.randn(2, len(work.chunks), layer.num_kv_heads, start + size, layer.head_dim)
    mask = causal_lower_right(size, start + size) if size > 1 and start else None
    attend = partial(functional.scaled_dot_product_attention, enable_gqa=True)
    return partial(attend, q, k, v, mask, is_causal=not start)


def scaled_mm(target, work):
    """Both of its operands are fp8, so its weights have as many bytes as our int8 ones."""
    target.require_fp8()
    x = functional.pad(work.x, (0, 0, 0, -len(work.x) % 16)).to(FP8)
    one = torch.ones((), device=target.device)
    return partial(torch._scaled_mm, x, work.weight.to(FP8).T, one, one, out_dtype=work.dtype)


def int4pack_mm(target, work):
    outputs, inputs = work.weight.shape
    scales_and_zeros = work.randn(inputs // GROUP_SIZES["int4"], outputs, 2)
    if target.is_rehearsal:
        values = torch.randint(16, (outputs, inputs), dtype=torch.int32)
        packed = torch._convert_weight_to_int4pack_for_cpu(values, INNER_K_TILES)
        return partial(
            torch._weight_int4pack_mm_for_cpu, work.x, packed, GROUP_SIZES["int4"], scales_and_zeros
        )
    pairs = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=target.device)
    packed = torch._convert_weight_to_int4pack(pairs, INNER_K_TILES)
    return partial(torch._weight_int4pack_mm, work.x, packed, GROUP_SIZES["int4"], scales_and_zeros)


# By name: a pattern for the benchmarks that the peer can run, and the peer. The libraries come
# last, because they may compile for minutes.
PEERS = {
    "SDPA": (r"decode (1x32k|128x2k)|prefill (4k|64 after 32k)", unpaged_attention),
    "_scaled_mm": (r"product .* int8", scaled_mm),
    "_weight_int4pack_mm": (r"product .* int4", int4pack_mm),
    **{
        name: (r"(decode|prefill) .*(k|x512)", partial(library_attention, name))
        for name in LIBRARIES
    },
}
