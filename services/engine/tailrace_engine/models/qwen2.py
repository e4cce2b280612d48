"""Qwen2 and Qwen2.5: a Llama with biases on Q, K and V."""

from tailrace_engine.layers.attention import Mixer, SelfAttention
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models.llama import LlamaForCausalLM


class Qwen2ForCausalLM(LlamaForCausalLM):
    def load_attention(self, loader: LayerLoader, index: int) -> Mixer:
        return SelfAttention(
            loader.qkv_parallel("q_proj", "k_proj", "v_proj", shape=self.shape, bias=True),
            loader.paged_attention(self.shape, **self.attention_options(loader, index)),
            loader.attention_output("o_proj", shape=self.shape, bias=False),
        )
