"""Paged attention. A block of the cache is [slot, K or V, KV head, dim]."""

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.ops import Batch, PagedCache
from tailrace_kernels.params import Attention, Norm


def write_cache(
    k: Tensor, v: Tensor | None, layer: Attention, cache: PagedCache, batch: Batch
) -> None:
    keys = normalized_heads(k, layer.head_dim, layer.k_norm)
    entries = [rotate(keys, layer, batch.positions)]
    if v is not None:
        entries.append(normalized_heads(v, layer.head_dim, layer.v_norm))
    block_size = cache.blocks.shape[1]
    limit = torch.finfo(cache.blocks.dtype).max
    blocks = cache.block_tables[batch.rows, batch.positions // block_size]
    stored = torch.stack(entries, dim=1).clamp(-limit, limit).to(cache.blocks.dtype)
    cache.blocks[blocks, batch.positions % block_size] = stored


def attend(q: Tensor, layer: Attention, cache: PagedCache, batch: Batch) -> Tensor:
    q = normalized_heads(q, layer.head_dim, layer.q_norm)
    q = rotate(q, layer, batch.positions)
    rows, counts = batch.rows.unique_consecutive(return_counts=True)
    sizes = counts.tolist()
    requests = zip(rows, q.split(sizes), batch.positions.split(sizes), strict=True)
    outputs = []
    for row, queries, positions in requests:
        table = cache.block_tables[row]
        outputs.append(attend_request(queries, positions, cache.blocks, table, layer))
    return torch.cat(outputs).flatten(1)


def normalized_heads(x: Tensor, head_dim: int, norm: Norm | None) -> Tensor:
    """Return a copy as [token, head, dim]. The norm covers as many dims as it has weights."""
    heads: Tensor = x.unflatten(1, (-1, head_dim)).clone()
    if norm:
        covered = heads[..., : len(norm.weight)]
        covered.copy_(functional.rms_norm(covered, norm.weight.shape, norm.weight, norm.eps))
    return heads


def rotate(heads: Tensor, layer: Attention, positions: Tensor) -> Tensor:
    if layer.rope is None:
        return heads
    cos, sin = layer.rope.table[positions, None].chunk(2, dim=-1)
    first = (layer.latent_dim or 0) + torch.arange(layer.rope.num_angles)
    second = first + layer.rope.dim // 2
    rotated = heads.clone()
    rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
    rotated[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return rotated


def attend_request(
    q: Tensor, positions: Tensor, blocks: Tensor, block_table: Tensor, layer: Attention
) -> Tensor:
    block_size = blocks.shape[1]
    past = torch.arange(int(positions[-1]) + 1)
    entries = blocks[block_table[past // block_size], past % block_size].float()
    keys = entries[:, 0]
    values = entries[:, -1, :, : layer.value_dim]  # a latent cache has only keys

    # The letters stand for token, KV head, query head of its group, dim and past position.
    grouped = q.unflatten(1, (layer.num_kv_heads, -1))
    scores = torch.einsum("tkgd,pkd->tkgp", grouped, keys) * layer.scale
    if layer.soft_cap:
        scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
    age = positions[:, None, None, None] - past
    visible = (age >= 0) & (age < (layer.sliding_window or len(past)))
    scores = scores.where(visible, -torch.inf)
    if layer.sinks is not None:
        sinks = layer.sinks.view(layer.num_kv_heads, -1, 1).expand(len(q), -1, -1, -1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(-1)[..., : len(past)]
    return torch.einsum("tkgp,pkd->tkgd", weights, values)
