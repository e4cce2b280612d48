"""Loads a Mamba2 layer. Families store it alike, but their configs name its sizes differently."""

from dataclasses import dataclass

from tailrace_engine.layers.recurrent import Mamba2
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.loading.parts import fused_part
from tailrace_kernels.params import Recurrence


@dataclass(frozen=True, kw_only=True)
class Mamba2Config:
    width: int
    num_heads: int
    head_dim: int
    num_groups: int  # the heads of a group share B, C and a norm
    state_dim: int
    conv_taps: int
    conv_bias: bool
    proj_bias: bool
    step_limits: tuple[float, float]
    eps: float


def load_mamba2(loader: LayerLoader, config: Mamba2Config) -> Mamba2:
    shard = loader.shard
    num_heads = config.num_heads
    shard.check_groups(num_heads, config.num_groups, "groups of Mamba2 heads")
    inner = num_heads * config.head_dim
    key_width = config.num_groups * config.state_dim
    conv_sizes = [inner, key_width, key_width]
    in_sizes = [inner, *conv_sizes, num_heads]
    in_part = fused_part("in_proj", in_sizes, [shard.part(size) for size in in_sizes])
    conv_part = fused_part("conv1d", conv_sizes, [shard.part(size) for size in conv_sizes])
    norm_weight = loader.per_head("norm.weight", inner)
    return Mamba2(
        ops=loader.ops,
        in_proj=loader.fused(in_part, inputs=config.width, bias=config.proj_bias),
        conv=loader.conv(conv_part, taps=config.conv_taps, bias=config.conv_bias, has_silu=True),
        recurrence=Recurrence(
            num_heads=num_heads // shard.size,
            num_key_heads=config.num_groups // shard.size,
            key_dim=config.state_dim,
            value_dim=config.head_dim,
            decay_rates=loader.per_head("A_log", num_heads).exp(),
            dt_bias=loader.per_head("dt_bias", num_heads),
            skip=loader.per_head("D", num_heads),
            step_limits=config.step_limits,
        ),
        norm=loader.norm(norm_weight, config.eps, group_size=inner // config.num_groups),
        out_proj=loader.row_parallel(
            "out_proj", inputs=inner, outputs=config.width, bias=config.proj_bias
        ),
    )
