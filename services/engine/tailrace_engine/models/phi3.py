"""Phi-3 and Phi-4: a Llama whose checkpoint has already fused its matrices."""

from tailrace_engine.layers.attention import Mixer, SelfAttention
from tailrace_engine.layers.mlp import FeedForward
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models.llama import LlamaForCausalLM


class Phi3ForCausalLM(LlamaForCausalLM):
    has_partial_rope = True

    def load_attention(self, loader: LayerLoader, index: int) -> Mixer:
        return SelfAttention(
            loader.qkv_parallel("qkv_proj", shape=self.shape, bias=False),
            loader.paged_attention(self.shape, **self.attention_options(loader, index)),
            loader.attention_output("o_proj", shape=self.shape, bias=False),
        )

    def load_mlp(self, loader: LayerLoader, index: int) -> FeedForward:
        names = "gate_up_proj", "down_proj"
        return loader.gated_mlp(self.width, self.config.intermediate_size, names=names)
