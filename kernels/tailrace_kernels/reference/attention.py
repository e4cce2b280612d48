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
    entries = [rotate(keys, layer, batch)]
    if v is not None:
        entries.append(normalized_heads(v, layer.head_dim, layer.v_norm))
    block_size = cache.blocks.shape[1]
    limit = torch.finfo(cache.blocks.dtype).max
    blocks = cache.block_tables[batch.rows, batch.positions // block_size]
    stored = torch.stack(entries, dim=1).clamp(-limit, limit).to(cache.blocks.dtype)
    cache.blocks[blocks, batch.positions % block_size] = stored


def attend(q: Tensor, layer: Attention, cache: PagedCache, batch: Batch) -> Tensor:
    q = normalized_heads(q, layer.head_dim, layer.q_norm)
    q = rotate(q, layer, batch)
    rows, counts = batch.rows.unique_consecutive(return_counts=True)
    sizes = counts.tolist()
    requests = zip(rows, q.split(sizes), visible_ranges(layer, batch).split(sizes), strict=True)
    outputs = []
    for row, queries, ranges in requests:
        table = cache.block_tables[row]
        outputs.append(attend_request(queries, ranges, cache.blocks, table, layer))
    return torch.cat(outputs).flatten(1)


def visible_ranges(layer: Attention, batch: Batch) -> Tensor:
    """Return the first and the last position that each token sees."""
    positions = batch.positions
    num_ahead, num_behind = batch.seen_by(layer)
    first = torch.zeros_like(positions)
    if layer.sliding_window:
        first = positions + 1 - layer.sliding_window
    if num_behind is not None:
        first = first.minimum(positions - num_behind)
    last = positions if num_ahead is None else positions + num_ahead
    return torch.stack([first, last], dim=1)


def normalized_heads(x: Tensor, head_dim: int, norm: Norm | None) -> Tensor:
    """Return a copy as [token, head, dim]. The norm covers as many dims as it has weights."""
    heads: Tensor = x.unflatten(1, (-1, head_dim)).clone()
    if norm:
        covered = heads[..., : len(norm.weight)]
        covered.copy_(functional.rms_norm(covered, norm.weight.shape, norm.weight, norm.eps))
    return heads


def rotate(heads: Tensor, layer: Attention, batch: Batch) -> Tensor:
    if layer.rope is None:
        return heads
    positions = batch.positions[:, None]
    axes, offsets = batch.mrope_of(layer)
    if axes is not None and offsets is not None:
        positions = positions + offsets[:, axes.repeat(2)]
    columns = torch.arange(2 * layer.rope.num_angles)
    cos, sin = layer.rope.table[positions, columns][:, None].chunk(2, dim=-1)
    first = (layer.latent_dim or 0) + torch.arange(layer.rope.num_angles)
    second = first + layer.rope.dim // 2
    rotated = heads.clone()
    rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
    rotated[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return rotated


def attend_request(
    q: Tensor, ranges: Tensor, blocks: Tensor, block_table: Tensor, layer: Attention
) -> Tensor:
    block_size = blocks.shape[1]
    first, last = ranges.T[..., None, None, None]
    past = torch.arange(int(last.max()) + 1)
    entries = blocks[block_table[past // block_size], past % block_size].float()
    keys = entries[:, 0]
    values = entries[:, -1, :, : layer.value_dim]  # a latent cache has only keys

    # The letters stand for token, KV head, query head of its group, dim and past position.
    grouped = q.unflatten(1, (layer.num_kv_heads, -1))
    scores = torch.einsum("tkgd,pkd->tkgp", grouped, keys) * layer.scale
    if layer.soft_cap:
        scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
    scores = scores.where((past >= first) & (past <= last), -torch.inf)
    if layer.sinks is not None:
        sinks = layer.sinks.view(layer.num_kv_heads, -1, 1).expand(len(q), -1, -1, -1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(-1)[..., : len(past)]
    return torch.einsum("tkgp,pkd->tkgd", weights, values)
