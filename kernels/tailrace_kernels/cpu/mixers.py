"""Launches the ops through which a token sees earlier ones: attention and the recurrent ops."""

import _tailrace_cpu as native
import torch
from torch import Tensor

from tailrace_kernels.cpu.launcher import Launcher
from tailrace_kernels.ops import Batch, PagedCache, dtype_name
from tailrace_kernels.params import MROPE_AXES, Attention, Conv, Recurrence

WIDEST_VECTOR = 16  # the floats in an AVX-512 register


def kv_block_shape(
    num_kv_heads: int, head_dim: int, block_size: int, *, is_latent: bool
) -> tuple[int, ...]:
    if block_size < WIDEST_VECTOR or block_size.bit_count() != 1:
        raise ValueError(
            f"the CPU kernels need a block size that is a power of two from 16 up, not {block_size}"
        )
    padded_dim = head_dim + -head_dim % WIDEST_VECTOR
    return num_kv_heads, 1 if is_latent else 2, block_size, padded_dim


def attention(
    launch: Launcher,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    layer: Attention,
    cache: PagedCache,
    batch: Batch,
    wanted: Tensor | None,
) -> Tensor:
    is_latent = bool(layer.latent_dim)
    if k is not None and (v is None) != is_latent:
        raise ValueError("attention needs v with k, unless it is latent")
    tokens = q.shape[0]
    head_dim = layer.head_dim
    kv_shape = tokens, layer.num_kv_heads * head_dim
    blocks = cache.blocks
    block_size = blocks.shape[-2]
    block_shape = kv_block_shape(layer.num_kv_heads, head_dim, block_size, is_latent=is_latent)
    address, stride = launch.view("cache.blocks", blocks, (len(blocks), *block_shape), blocks.dtype)
    tables = cache.block_tables
    tables_shape = len(tables), tables.shape[-1]
    rope = layer.rope
    q_norm, k_norm, v_norm, eps = layer.norm_weights()
    axes, offsets = batch.mrope_of(layer)
    num_ahead, num_behind = batch.seen_by(layer)
    return launch(
        native.Program.attention,
        out=launch.new_output(tokens, layer.num_heads * layer.value_dim),
        q=launch.view("q", q, (tokens, layer.num_heads * head_dim)),
        k=launch.view("k", k, kv_shape),
        v=launch.view("v", v, kv_shape),
        cache=address,
        block_stride=stride,
        dtype=native.Dtype[dtype_name(blocks.dtype)],
        positions=launch.ints("batch.positions", batch.positions, tokens),
        rows=launch.ints("batch.rows", batch.rows, tokens),
        block_tables=launch.address("cache.block_tables", tables, tables_shape, torch.int32),
        rope=launch.address("rope.table", rope.table, rope.table.shape) if rope else 0,
        q_norm=launch.address("q_norm.weight", q_norm, (head_dim,)),
        k_norm=launch.address("k_norm.weight", k_norm, (layer.value_dim,)),
        v_norm=launch.address("v_norm.weight", v_norm, (head_dim,)),
        sinks=launch.address("sinks", layer.sinks, (layer.num_heads,)),
        max_blocks=tables_shape[1],
        block_size=block_size,
        num_heads=layer.num_heads,
        num_kv_heads=layer.num_kv_heads,
        head_dim=head_dim,
        padded_dim=block_shape[-1],
        latent_dim=layer.latent_dim or 0,
        num_angles=rope.num_angles if rope else 0,
        rope_dim=rope.dim if rope else 0,
        sliding_window=layer.sliding_window or 0,
        scale=layer.scale,
        eps=eps,
        soft_cap=layer.soft_cap or 0,
        wanted=launch.ints("wanted", wanted, tokens),
        rope_axes=launch.ints("rope.axes", axes, rope.num_angles) if rope else 0,
        rope_offsets=launch.address("rope_offsets", offsets, (tokens, MROPE_AXES), torch.int32),
        num_ahead=launch.ints("batch.num_ahead", num_ahead, tokens),
        num_behind=launch.ints("batch.num_behind", num_behind, tokens),
    )


def conv(launch: Launcher, x: Tensor, layer: Conv, states: Tensor, batch: Batch) -> Tensor:
    tokens = x.shape[0]
    taps, channels = layer.weight.shape
    return launch(
        native.Program.conv,
        out=launch.new_output(tokens, channels),
        x=launch.view("x", x, (tokens, channels)),
        states=launch.view("states", states, (len(states), layer.state_size)),
        weight=launch.address("weight", layer.weight, (taps, channels)),
        bias=launch.address("bias", layer.bias, (channels,)),
        channels=channels,
        kernel_size=taps,
        has_silu=layer.has_silu,
        **sequences(launch, batch, tokens),
    )


def recurrence(
    launch: Launcher,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    beta: Tensor | None,
    layer: Recurrence,
    states: Tensor,
    batch: Batch,
) -> Tensor:
    tokens = q.shape[0]
    heads = layer.num_heads
    key_shape = tokens, layer.num_key_heads * layer.key_dim
    value_shape = tokens, heads * layer.value_dim
    min_dt, max_dt = layer.step_limits
    return launch(
        native.Program.recurrence,
        out=launch.new_output(*value_shape),
        q=launch.view("q", q, key_shape),
        k=launch.view("k", k, key_shape),
        v=launch.view("v", v, value_shape),
        dt=launch.view("dt", dt, (tokens, heads)),
        beta=launch.view("beta", beta, (tokens, heads)),
        states=launch.view("states", states, (len(states), layer.state_size)),
        decay_rates=launch.address("decay_rates", layer.decay_rates, (heads,)),
        dt_bias=launch.address("dt_bias", layer.dt_bias, (heads,)),
        skip=launch.address("skip", layer.skip, (heads,)),
        num_heads=heads,
        num_key_heads=layer.num_key_heads,
        key_dim=layer.key_dim,
        value_dim=layer.value_dim,
        min_dt=min_dt,
        max_dt=max_dt,
        **sequences(launch, batch, tokens),
    )


def sequences(launch: Launcher, batch: Batch, tokens: int) -> dict[str, int]:
    return {
        "positions": launch.ints("batch.positions", batch.positions, tokens),
        "rows": launch.ints("batch.rows", batch.rows, tokens),
        "tentative": launch.ints("batch.tentative", batch.tentative, tokens),
    }
