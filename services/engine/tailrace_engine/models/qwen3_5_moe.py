"""Qwen3.5-MoE and Qwen3-Next: Qwen3.5's mixers, with experts and a gated shared expert."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tailrace_engine.layers.experts import WithSharedExpert
from tailrace_engine.layers.linear import Linear
from tailrace_engine.layers.mlp import MLP, FeedForward
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.loading.parts import Part, per_head_part
from tailrace_engine.models.qwen3_5 import Qwen3_5ForCausalLM
from tailrace_engine.models.qwen3_moe import MOE_KEYS, has_experts, load_qwen_moe
from tailrace_kernels.ops import Batch, Ops


@dataclass(frozen=True)
class GatedSharedExpert:
    ops: Ops[Any]
    shared_expert: MLP
    shared_expert_gate: Linear  # it has one output

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        gate = self.shared_expert_gate(x, batch)
        return self.ops.gate(self.shared_expert(x, batch), gate, "sigmoid")


class Qwen3_5MoeForCausalLM(Qwen3_5ForCausalLM):
    config_keys = (*Qwen3_5ForCausalLM.config_keys, *MOE_KEYS, "shared_expert_intermediate_size")

    def load_mlp(self, loader: LayerLoader, index: int) -> FeedForward:
        return self.load_moe(loader, renormalizes=True)

    def load_moe(self, loader: LayerLoader, *, renormalizes: bool) -> FeedForward:
        inner = self.config.shared_expert_intermediate_size
        shared = GatedSharedExpert(
            self.ops,
            loader.within("shared_expert").gated_mlp(self.width, inner),
            loader.router("shared_expert_gate", inputs=self.width, outputs=1),
        )
        routed = load_qwen_moe(loader, self.config, renormalizes=renormalizes)
        return WithSharedExpert(self.ops, routed, shared)


class Qwen3NextForCausalLM(Qwen3_5MoeForCausalLM):
    def load_mlp(self, loader: LayerLoader, index: int) -> FeedForward:
        if not has_experts(self.config, index):
            return loader.gated_mlp(self.width, self.config.intermediate_size)
        return self.load_moe(loader, renormalizes=self.config.norm_topk_prob)

    def in_proj_parts(self, loader: LayerLoader) -> Sequence[Part]:
        """Here two modules hold the rows, which are grouped by key head."""
        config = self.config
        num_key_heads = config.linear_num_key_heads
        own = self.shard.heads(num_key_heads)
        group = config.linear_num_value_heads // num_key_heads
        qkvz = [config.linear_key_head_dim] * 2 + [group * config.linear_value_head_dim] * 2
        return [
            per_head_part("in_proj_qkvz", qkvz, num_key_heads, own),
            per_head_part("in_proj_ba", [group, group], num_key_heads, own),
        ]
