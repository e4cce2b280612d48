"""gpt-oss: attention sinks, and experts with biases and a clamped activation."""

from dataclasses import replace
from typing import Any

from tailrace_engine.layers.experts import SparseMoE
from tailrace_engine.layers.mlp import FeedForward
from tailrace_engine.loading.expert_loader import ExpertShape, load_experts
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models.llama import LlamaForCausalLM
from tailrace_kernels.params import ClampedSwiglu, Routing


class GptOssForCausalLM(LlamaForCausalLM):
    config_keys = (
        *LlamaForCausalLM.config_keys,
        "num_experts_per_tok",
        "num_local_experts",
        "swiglu_alpha",
        "swiglu_limit",
    )

    def attention_options(self, loader: LayerLoader, index: int) -> dict[str, Any]:
        sinks = loader.per_head("sinks", self.shape.num_heads)
        return super().attention_options(loader, index) | {"sinks": sinks}

    def load_mlp(self, loader: LayerLoader, index: int) -> FeedForward:
        config = self.config
        # Older releases of Transformers have these two as constants.
        alpha = getattr(config, "swiglu_alpha", 1.702)
        limit = getattr(config, "swiglu_limit", 7.0)
        shape = ExpertShape(
            num_experts=config.num_local_experts,
            width=self.width,
            inner=config.intermediate_size,
            activation=ClampedSwiglu(alpha, limit),
            has_bias=True,
            is_interleaved=True,
        )
        experts = replace(loader.within("experts"), transposed=True)
        return SparseMoE(
            loader.router("router", inputs=self.width, outputs=shape.num_experts, bias=True),
            load_experts(experts, shape, Routing(config.num_experts_per_tok)),
        )
