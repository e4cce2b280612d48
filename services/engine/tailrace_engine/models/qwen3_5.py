"""Qwen3.5 and its successors: mostly gated delta nets, with gated attention in every few layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from tailrace_engine.layers.attention import Mixer, SelfAttention
from tailrace_engine.layers.mtp import MtpHead
from tailrace_engine.layers.norm import NormLayer
from tailrace_engine.layers.recurrent import GatedDeltaNet
from tailrace_engine.layers.rope import with_mrope
from tailrace_engine.loading.config_keys import MROPE_KEYS
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.loading.parts import Part, fused_part, per_head_part
from tailrace_engine.loading.rounding import Role
from tailrace_engine.models.family import cache_specs
from tailrace_engine.models.qwen3 import Qwen3ForCausalLM
from tailrace_engine.speculative_config import refusal
from tailrace_kernels.ops import Batch, PagedCache
from tailrace_kernels.params import Recurrence, Rope


class GatedAttention(SelfAttention):
    def __call__(self, x: Tensor, cache: PagedCache, batch: Batch) -> Tensor:
        attention = self.attention
        widths = [attention.q_width, attention.q_width, attention.kv_width, attention.kv_width]
        q, gate, k, v = self.qkv_proj(x, batch).split(widths, dim=1)
        with attention.ops.skip_unneeded(batch.wanted):
            x = attention(q, k, v, cache, batch)
            x = attention.ops.gate(x, gate, "sigmoid")
            return self.o_proj(x, batch)


class Qwen3_5ForCausalLM(Qwen3ForCausalLM):
    config_keys: ClassVar[tuple[str, ...]] = (
        *Qwen3ForCausalLM.config_keys,
        *MROPE_KEYS,
        "full_attention_interval",
        "linear_conv_kernel_dim",
        "linear_key_head_dim",
        "linear_num_key_heads",
        "linear_num_value_heads",
        "linear_value_head_dim",
    )
    layer_types = ("linear_attention", "full_attention")
    has_partial_rope = True

    def __init__(self, config: Any, loader: LayerLoader, max_positions: int) -> None:
        super().__init__(config, loader, max_positions)
        loader.leave_out("visual")

    def load_mtp_head(self, loader: LayerLoader) -> None:
        if "mtp.fc.weight" not in loader.weights:
            raise refusal("the checkpoint has no mtp.fc.weight: use a draft model or ngram")
        loader = loader.within("mtp")
        width = self.width
        # Its one layer is of the same kind as the model's last layer of attention.
        kinds = list(self.config.layer_types)
        index = len(kinds) - 1 - kinds[::-1].index("full_attention")
        layer = self.load_layer(loader.within("layers.0"), index)
        fc = partial(loader.replicated, "fc", inputs=2 * width, outputs=width)
        self.mtp_head = MtpHead(
            self.ops,
            self.embed,
            self.load_norm(loader, "pre_fc_norm_embedding", width),
            self.load_norm(loader, "pre_fc_norm_hidden", width),
            fc_embedding=fc(columns=range(width)),
            fc_hidden=fc(columns=range(width, 2 * width)),
            layer=layer,
            norm=self.load_norm(loader, "norm", width),
        )
        self.cache_specs = cache_specs([*self.layers, layer])

    def load_ropes(self, loader: LayerLoader) -> Sequence[Rope | None]:
        sections = self.config.rope_parameters.get("mrope_section", [11, 11, 10])
        return with_mrope(super().load_ropes(loader), sections, is_interleaved=True)

    def load_norm(self, loader: LayerLoader, module: str, size: int) -> NormLayer:
        return loader.rms_norm(module, size, self.config.rms_norm_eps, offset=1)

    def load_mixer(self, loader: LayerLoader, index: int) -> Mixer:
        if self.config.layer_types[index] == "linear_attention":
            return self.load_delta_net(loader.within("linear_attn"))
        return super().load_mixer(loader, index)

    def load_attention(self, loader: LayerLoader, index: int) -> Mixer:
        shape = self.shape
        bias = self.config.attention_bias
        own_heads = self.shard.heads(shape.num_heads)
        q_and_gate = per_head_part("q_proj", [shape.head_dim] * 2, shape.num_heads, own_heads)
        k = loader.head_part("k_proj", shape.num_kv_heads, shape.head_dim)
        v = loader.head_part("v_proj", shape.num_kv_heads, shape.head_dim)
        return GatedAttention(
            loader.fused(q_and_gate, k, v, inputs=self.width, bias=bias, role=Role.QKV_OR_UP),
            loader.paged_attention(shape, **self.attention_options(loader, index)),
            loader.attention_output("o_proj", shape=shape, bias=bias),
        )

    def load_delta_net(self, loader: LayerLoader) -> Mixer:
        config = self.config
        num_heads = config.linear_num_value_heads
        num_key_heads = config.linear_num_key_heads
        value_dim = config.linear_value_head_dim
        self.shard.check_groups(num_heads, num_key_heads, "key heads of the gated delta net")
        recurrence = Recurrence(
            num_heads=num_heads // self.shard.size,
            num_key_heads=num_key_heads // self.shard.size,
            key_dim=config.linear_key_head_dim,
            value_dim=value_dim,
            decay_rates=loader.per_head("A_log", num_heads).exp(),
            dt_bias=loader.per_head("dt_bias", num_heads),
        )
        norm_weight = loader.floats("norm.weight", value_dim).repeat(recurrence.num_heads)
        taps = config.linear_conv_kernel_dim
        return GatedDeltaNet(
            ops=self.ops,
            in_proj=loader.fused(*self.in_proj_parts(loader), inputs=self.width),
            conv=loader.conv(self.qkv_part("conv1d"), taps=taps, bias=False, has_silu=True),
            recurrence=recurrence,
            norm=loader.norm(norm_weight, config.rms_norm_eps, group_size=value_dim),
            out_proj=loader.row_parallel(
                "out_proj", inputs=num_heads * value_dim, outputs=self.width, bias=False
            ),
        )

    def in_proj_parts(self, loader: LayerLoader) -> Sequence[Part]:
        """Describe the rows for q, k, v, z, beta and dt, in that order."""
        num_heads = self.config.linear_num_value_heads
        return [
            self.qkv_part("in_proj_qkv"),
            loader.head_part("in_proj_z", num_heads, self.config.linear_value_head_dim),
            loader.head_part("in_proj_b", num_heads, 1),
            loader.head_part("in_proj_a", num_heads, 1),
        ]

    def qkv_part(self, module: str) -> Part:
        key_width = self.config.linear_num_key_heads * self.config.linear_key_head_dim
        value_width = self.config.linear_num_value_heads * self.config.linear_value_head_dim
        sizes = [key_width, key_width, value_width]
        return fused_part(module, sizes, [self.shard.part(size) for size in sizes])
