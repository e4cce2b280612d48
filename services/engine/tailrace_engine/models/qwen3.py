"""Qwen3: a Llama with an RMSNorm on each head of Q and of K, before RoPE."""

from typing import Any

from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models.llama import LlamaForCausalLM


class Qwen3ForCausalLM(LlamaForCausalLM):
    def attention_options(self, loader: LayerLoader, index: int) -> dict[str, Any]:
        return super().attention_options(loader, index) | {
            "q_norm": self.load_norm(loader, "q_norm", self.shape.head_dim),
            "k_norm": self.load_norm(loader, "k_norm", self.shape.head_dim),
        }
