"""Multi-head latent attention (MLA), in its absorbed form.

A token's keys and values for all heads are linear in one short latent vector, and only that is
cached. So each query is moved into the latent's space, all heads attend over the latents, and each
head's result is then expanded. Prefill does the same, so the chunk size changes no bit.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tailrace_engine.layers.attention import AttentionShape
from tailrace_engine.layers.mlp import FeedForward
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.loading.parts import Part
from tailrace_kernels.ops import Batch, PagedCache
from tailrace_kernels.params import Rope

NORM_EPS = 1e-6  # Transformers does not give these norms the config's rms_norm_eps


class LatentAttention:
    def __init__(self, config: Any, loader: LayerLoader, rope: Rope | None) -> None:
        num_heads = config.num_attention_heads
        latent_dim = config.kv_lora_rank
        head_dim = latent_dim + config.qk_rope_head_dim
        shape = AttentionShape(
            hidden_size=config.hidden_size, num_heads=num_heads, num_kv_heads=1, head_dim=head_dim
        )
        self.ops = loader.ops
        self.attention = loader.paged_attention(
            shape,
            scale=attention_scale(config),
            k_norm=loader.rms_norm("kv_a_layernorm", latent_dim, NORM_EPS),
            rope=rope,
            latent_dim=latent_dim,
        )
        self.cache_spec = self.attention.cache_spec
        self.q_proj = load_q_proj(config, loader)
        kv_spans = [range(latent_dim), *rope_spans(config, first=latent_dim)]
        kv_part = Part("kv_a_proj_with_mqa", head_dim, kv_spans)
        self.kv_a_proj = loader.fused(kv_part, inputs=shape.hidden_size, bias=config.attention_bias)

        # These two are small beside the others, and one is transposed, so they are kept plain.
        key_rows = config.qk_nope_head_dim
        head_rows = key_rows + config.v_head_dim
        name = f"{loader.prefix}kv_b_proj.weight"
        kv_b = loader.weights.matrix(name, num_heads * head_rows, latent_dim)
        if not isinstance(kv_b, Tensor):
            kv_b = kv_b.restore().to(kv_b.dtype)
        by_head = kv_b.split(head_rows)
        heads = loader.shard.heads(num_heads)
        self.absorb = loader.stack(
            heads, lambda head: self.ops.pack(absorb_matrix(config, by_head[head][:key_rows]))
        )
        self.expand = loader.stack(heads, lambda head: self.ops.pack(by_head[head][key_rows:]))
        self.o_proj = loader.row_parallel(
            "o_proj",
            inputs=num_heads * config.v_head_dim,
            outputs=shape.hidden_size,
            bias=config.attention_bias,
        )

    def __call__(self, x: Tensor, cache: PagedCache, batch: Batch) -> Tensor:
        latent = self.kv_a_proj(x, batch)
        with self.ops.skip_unneeded(batch.wanted):
            q = self.ops.linear_per_head(self.q_proj(x, batch), self.absorb)
            x = self.attention(q, latent, None, cache, batch)
            x = self.ops.linear_per_head(x, self.expand)
            return self.o_proj(x, batch)


def load_q_proj(config: Any, loader: LayerLoader) -> FeedForward:
    """Larger models compute Q through a bottleneck with a norm."""
    width = config.hidden_size
    rank = config.q_lora_rank
    num_heads = config.num_attention_heads
    head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
    if rank is None:
        return loader.fused(loader.head_part("q_proj", num_heads, head_dim), inputs=width)
    q_a_proj = loader.replicated("q_a_proj", inputs=width, outputs=rank, bias=config.attention_bias)
    q_a_layernorm = loader.rms_norm("q_a_layernorm", rank, NORM_EPS)
    q_b_proj = loader.fused(loader.head_part("q_b_proj", num_heads, head_dim), inputs=rank)
    return lambda x, batch: q_b_proj(q_a_layernorm(q_a_proj(x, batch)), batch)


def rope_spans(config: Any, first: int) -> list[range]:
    """Order RoPE's dims as the kernels expect: the first of each pair, and then the second."""
    end = first + config.qk_rope_head_dim
    if config.rope_interleave:
        return [range(first, end, 2), range(first + 1, end, 2)]
    return [range(first, end)]


def absorb_matrix(config: Any, key_weight: Tensor) -> Tensor:
    """Return the matrix that moves a head's query to the latent's space. RoPE's dims stay."""
    plain_dim, latent_dim = key_weight.shape
    rope_dim = config.qk_rope_head_dim
    order = [dim for span in rope_spans(config, first=0) for dim in span]
    matrix = key_weight.new_zeros(latent_dim + rope_dim, plain_dim + rope_dim)
    matrix[:latent_dim, :plain_dim].copy_(key_weight.T)
    matrix[latent_dim:, plain_dim:].copy_(torch.eye(rope_dim)[order])
    return matrix


def attention_scale(config: Any) -> float:
    """With YaRN, `mscale_all_dim` sharpens the scores of all dims, not only of the rotated ones."""
    scale: float = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    rope = config.rope_parameters
    if rope.get("rope_type", "default") != "default" and rope.get("factor", 1) > 1:
        scale *= (1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])) ** 2
    return scale
