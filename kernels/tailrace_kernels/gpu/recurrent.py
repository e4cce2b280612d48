"""Launches the ops that carry a state from one token to the next."""

import torch
from torch import Tensor

from tailrace_kernels.gpu.kernels import conv as conv_kernels
from tailrace_kernels.gpu.kernels import recurrent as kernels
from tailrace_kernels.gpu.launch import block_for, cdiv, launch, row_stride
from tailrace_kernels.gpu.tiles import TileTable
from tailrace_kernels.gpu.work_lists import RecurrencePlanner
from tailrace_kernels.ops import Batch
from tailrace_kernels.params import Conv, Recurrence

CHANNELS_PER_PROGRAM = 512
MIN_TILED_TOKENS = 17  # fewer are quicker one at a time
NEVER = 2**30


def conv(x: Tensor, layer: Conv, states: Tensor, batch: Batch) -> Tensor:
    taps, channels = layer.weight.shape
    out = x.new_empty(x.shape)
    for target in out, None:
        launch(
            conv_kernels.conv,
            (len(x), cdiv(channels, CHANNELS_PER_PROGRAM)),
            x=x,
            weight=layer.weight,
            bias=layer.bias,
            out=target,
            states=states,
            positions=batch.positions,
            rows=batch.rows,
            tentative=batch.tentative,
            tokens=len(x),
            x_stride=row_stride(x),
            state_stride=row_stride(states),
            channels=channels,
            PAST=taps - 1,
            HAS_SILU=layer.has_silu,
            BLOCK=CHANNELS_PER_PROGRAM,
        )
    return out


class Recurrences:
    """Prompts go through the tiled kernel, unless `deterministic`: its bits depend on chunking."""

    def __init__(self, table: TileTable, *, deterministic: bool) -> None:
        self._table = table
        self._deterministic = deterministic

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        beta: Tensor | None,
        layer: Recurrence,
        states: Tensor,
        batch: Batch,
    ) -> Tensor:
        out = v.new_empty(v.shape)
        lists = batch.get_work_lists()
        # Tensor cores would round float32 inputs.
        uses_tiles = not self._deterministic and v.dtype != torch.float32
        min_tiled = MIN_TILED_TOKENS if uses_tiles else NEVER
        min_step, max_step = layer.step_limits
        for is_tiled in [True, False] if len(q) >= min_tiled else [False]:
            tile = self._table.tiles[self._tile_name(is_tiled=is_tiled, is_delta=beta is not None)]
            runs = lists.get(RecurrencePlanner(min_tiled, is_tiled), len(q))
            launch(
                kernels.tiled_recurrence if is_tiled else kernels.stepwise_recurrence,
                (cdiv(layer.value_dim, tile.n), layer.num_heads, len(runs)),
                q=q,
                k=k,
                v=v,
                dt=dt,
                beta=beta,
                out=out,
                states=states,
                decay_rates=layer.decay_rates,
                dt_bias=layer.dt_bias,
                skip=layer.skip,
                runs=runs,
                q_stride=row_stride(q),
                k_stride=row_stride(k),
                v_stride=row_stride(v),
                dt_stride=row_stride(dt),
                beta_stride=row_stride(beta),
                state_stride=row_stride(states),
                min_step=float(min_step),
                max_step=float(max_step),
                HEADS=layer.num_heads,
                KEY_HEADS=layer.num_key_heads,
                KEY_DIM=layer.key_dim,
                VALUE_DIM=layer.value_dim,
                BLOCK_T=tile.m,
                BLOCK_K=block_for(layer.key_dim),
                BLOCK_V=tile.n,
                **tile.options,
            )
        return out

    def _tile_name(self, *, is_tiled: bool, is_delta: bool) -> str:
        if self._deterministic:
            return "deterministic_recurrence"
        if not is_tiled:
            return "stepwise_recurrence"
        return "tiled_delta_rule" if is_delta else "tiled_mamba2"
