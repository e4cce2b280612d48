"""LFM2: a Llama under other names, with a gated short convolution in most layers."""

from tailrace_engine.layers.attention import Mixer, SelfAttention
from tailrace_engine.layers.mlp import FeedForward
from tailrace_engine.layers.norm import NormLayer
from tailrace_engine.layers.recurrent import ShortConv
from tailrace_engine.loading.config_keys import ROPE_KEYS
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.loading.parts import Part, fused_part
from tailrace_engine.models.llama import DecoderLayer, LlamaDecoderLayer, LlamaForCausalLM


class Lfm2ForCausalLM(LlamaForCausalLM):
    config_keys = (
        *ROPE_KEYS,
        "block_auto_adjust_ff_dim",
        "block_ff_dim",
        "block_ffn_dim_multiplier",
        "block_multiple_of",
        "conv_L_cache",
        "conv_bias",
        "full_attn_idxs",
        "intermediate_size",
        "norm_eps",
        "tie_embedding",
    )
    allowed_values = {}
    layer_types = ("conv", "full_attention")
    tensor_renames = {"embedding_norm.": "norm."}

    def load_norm(self, loader: LayerLoader, module: str, size: int) -> NormLayer:
        return loader.rms_norm(module, size, self.config.norm_eps)

    def load_layer(self, loader: LayerLoader, index: int) -> DecoderLayer:
        return LlamaDecoderLayer(
            self.ops,
            input_layernorm=self.load_norm(loader, "operator_norm", self.width),
            self_attn=self.load_mixer(loader, index),
            post_attention_layernorm=self.load_norm(loader, "ffn_norm", self.width),
            mlp=self.load_mlp(loader.within("feed_forward"), index),
        )

    def load_mixer(self, loader: LayerLoader, index: int) -> Mixer:
        if self.config.layer_types[index] == "conv":
            return self.load_short_conv(loader.within("conv"))
        return super().load_mixer(loader, index)

    def load_short_conv(self, loader: LayerLoader) -> Mixer:
        width = self.width
        bias = self.config.conv_bias
        own = self.shard.part(width)
        in_part = fused_part("in_proj", [width] * 3, [own] * 3)
        conv_part = Part("conv", width, [own])
        return ShortConv(
            ops=self.ops,
            in_proj=loader.fused(in_part, inputs=width, bias=bias),
            conv=loader.conv(conv_part, taps=self.config.conv_L_cache, bias=bias, has_silu=False),
            out_proj=loader.row_parallel("out_proj", inputs=width, outputs=width, bias=bias),
        )

    def load_attention(self, loader: LayerLoader, index: int) -> Mixer:
        return SelfAttention(
            loader.qkv_parallel("q_proj", "k_proj", "v_proj", shape=self.shape, bias=False),
            loader.paged_attention(
                self.shape,
                q_norm=self.load_norm(loader, "q_layernorm", self.shape.head_dim),
                k_norm=self.load_norm(loader, "k_layernorm", self.shape.head_dim),
                rope=self.ropes[index],
            ),
            loader.attention_output("out_proj", shape=self.shape, bias=False),
        )

    def load_mlp(self, loader: LayerLoader, index: int) -> FeedForward:
        config = self.config
        inner = config.intermediate_size
        if config.block_auto_adjust_ff_dim:
            inner = int(config.block_ffn_dim_multiplier * (2 * inner // 3))
            inner += -inner % config.block_multiple_of
        return loader.gated_mlp(self.width, inner, names=("w1", "w3", "w2"))
