"""Compares a model over paged attention with Transformers' plain run of it.

Two prompts go through the model in short chunks, side by side. The results differ if anything but
attention carries one token to the next, or if attention does more than its arguments say.
"""

from typing import Any

import torch
from torch import Tensor

from tailrace_engine.fallback.attention import UnsupportedError
from tailrace_engine.fallback.model import TransformersModel
from tailrace_kernels.ops import Batch, PagedCache

NUM_PROMPTS = 2
PROMPT_TOKENS = 32  # it is also the size of a block, so each prompt has one
CHUNK_TOKENS = 5
# The most that the logits may differ by, as a share of their spread.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def make_prompts(vocab_size: int, max_positions: int, device: torch.device) -> Tensor:
    shape = NUM_PROMPTS, min(PROMPT_TOKENS, max_positions)
    return torch.randint(vocab_size, shape, generator=torch.Generator().manual_seed(0)).to(device)


@torch.no_grad()
def plain_logits(model: Any, prompts: Tensor) -> Tensor:
    logits: Tensor = model(input_ids=prompts, use_cache=False).logits
    return logits.float().clone()


def check_paged_logits(
    model: TransformersModel, prompts: Tensor, expected: Tensor, dtype: torch.dtype
) -> None:
    difference = paged_logits(model, prompts, dtype) - expected
    error = float(difference.square().mean().sqrt() / expected.std())
    if not error <= TOLERANCES[dtype]:  # so that NaN fails too
        raise UnsupportedError(
            f"gives other logits in chunks than in Transformers' plain run (by {error:.1%})"
        )


def paged_logits(model: TransformersModel, prompts: Tensor, dtype: torch.dtype) -> Tensor:
    device = prompts.device
    rows = torch.arange(NUM_PROMPTS, dtype=torch.int32, device=device)
    caches = []
    for spec in model.cache_specs:
        shape = model.ops.kv_block_shape(spec.num_kv_heads, spec.head_dim, PROMPT_TOKENS)
        blocks = torch.zeros(NUM_PROMPTS, *shape, dtype=dtype, device=device)
        caches.append(PagedCache(blocks, block_tables=rows[:, None]))

    pieces = []
    all_positions = torch.arange(prompts.shape[1], dtype=torch.int32, device=device)
    for positions in all_positions.split(CHUNK_TOKENS):
        batch = Batch(
            token_ids=prompts[:, positions].flatten().int(),
            positions=positions.repeat(NUM_PROMPTS),
            rows=rows.repeat_interleave(len(positions)),
        )
        logits = model.compute_logits(model.forward(batch, caches))
        pieces.append(logits.unflatten(0, (NUM_PROMPTS, -1)).clone())
    return torch.cat(pieces, dim=1)
