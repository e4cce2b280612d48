"""Qwen3: a Llama with an RMSNorm on each head of Q and of K, before RoPE."""

from tailrace_engine.layers.attention import Mixer, SelfAttention
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models import family
from tailrace_engine.models.llama import LlamaForCausalLM


class Qwen3ForCausalLM(LlamaForCausalLM):
    def load_attention(self, loader: LayerLoader, index: int) -> Mixer:
        bias = self.config.attention_bias
        eps = self.config.rms_norm_eps
        return SelfAttention(
            loader.qkv_parallel("q_proj", "k_proj", "v_proj", shape=self.shape, bias=bias),
            loader.paged_attention(
                self.shape,
                q_norm=loader.rms_norm("q_norm", self.shape.head_dim, eps),
                k_norm=loader.rms_norm("k_norm", self.shape.head_dim, eps),
                rope=self.rope,
                sliding_window=family.sliding_window(self.config, index),
            ),
            loader.attention_output("o_proj", shape=self.shape, bias=bias),
        )
