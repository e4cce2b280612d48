"""Paged attention, registered with Transformers as one of its attention implementations.

A step's tokens reach the model as one sequence, with each token's true position. Attention is the
only place where they may meet, and here it keeps the requests apart.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from tailrace_engine.kv_cache.spec import AttentionSpec
from tailrace_kernels.ops import Batch, Ops, PagedCache
from tailrace_kernels.params import Attention

IMPLEMENTATION = "tailrace"
# Models pass these on to attention, but they do not change its result.
HARMLESS_ARGUMENTS = {"cache_position", "dropout", "logits_to_keep", "position_ids", "return_dict"}


class UnsupportedError(Exception):
    """The model does something that paged attention would not. The message completes "it ..."."""


@dataclass(frozen=True)
class CausalMask:
    """Stands in for the mask tensor that a model would give its attention."""

    window: int | None

    def __getitem__(self, _: object) -> "CausalMask":
        """Some models cut the mask to the length of their input."""
        return self


@dataclass
class ForwardPass:
    """The n-th call of attention in a pass uses the n-th cache."""

    ops: Ops[Any]
    batch: Batch
    caches: Sequence[PagedCache] | None  # None in the first pass, which only finds the specs
    specs: list[AttentionSpec] = field(default_factory=list)


current_pass: ContextVar[ForwardPass] = ContextVar("current_pass")


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, paged_attention)
    AttentionMaskInterface.register(IMPLEMENTATION, make_mask)


def make_mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> CausalMask:
    if use_vmap:  # Transformers sets it when a model adds a rule of its own
        raise UnsupportedError("has an attention mask that is neither causal nor a sliding window")
    return CausalMask(local_size)


def paged_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """Take [1, heads, tokens, dim], and return [1, tokens, heads, dim] and no weights."""
    check_arguments(others)
    if is_causal is False or not getattr(module, "is_causal", True):
        raise UnsupportedError("has attention that is not causal")
    if isinstance(attention_mask, CausalMask):
        sliding_window = attention_mask.window
    elif attention_mask is not None:
        raise UnsupportedError("makes its own attention mask")

    _, num_heads, tokens, key_dim = query.shape
    value_dim = value.shape[-1]
    layer = Attention(
        num_heads=num_heads,
        num_kv_heads=key.shape[1],
        head_dim=max(key_dim, value_dim),
        scale=key_dim**-0.5 if scaling is None else float(scaling),
        sliding_window=sliding_window,
        soft_cap=softcap,
        sinks=None if s_aux is None else s_aux.float(),
    )
    forward = current_pass.get()
    index = len(forward.specs)
    forward.specs.append(AttentionSpec(layer.num_kv_heads, layer.head_dim, sliding_window))
    if forward.caches is None:
        return value.new_zeros(1, tokens, num_heads, value_dim), None
    q, k, v = (as_rows(heads, layer.head_dim).to(value.dtype) for heads in (query, key, value))
    out = forward.ops.attention(q, k, v, layer, forward.caches[index], forward.batch)
    return out.view(1, tokens, num_heads, -1)[..., :value_dim].contiguous(), None


def check_arguments(arguments: dict[str, object]) -> None:
    for name, value in arguments.items():
        if name not in HARMLESS_ARGUMENTS and value is not None and value is not False:
            raise UnsupportedError(f"gives its attention the argument {name}")


def as_rows(heads: Tensor, head_dim: int) -> Tensor:
    """Return a copy as [tokens, heads * head_dim]. Zeros widen the narrower of keys and values."""
    padded = functional.pad(heads[0].transpose(0, 1), (0, head_dim - heads.shape[-1]))
    return padded.clone(memory_format=torch.contiguous_format).flatten(1)
