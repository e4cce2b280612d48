"""Qwen3-MoE: a Qwen3 with experts in place of most MLPs."""

from typing import Any

from tailrace_engine.layers.experts import SparseMoE
from tailrace_engine.layers.mlp import FeedForward
from tailrace_engine.loading.expert_loader import ExpertShape, load_sparse_moe
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models.qwen3 import Qwen3ForCausalLM
from tailrace_kernels.params import Routing

MOE_KEYS = (
    "decoder_sparse_step",
    "mlp_only_layers",
    "moe_intermediate_size",
    "norm_topk_prob",
    "num_experts",
    "num_experts_per_tok",
    "num_local_experts",
)


class Qwen3MoeForCausalLM(Qwen3ForCausalLM):
    config_keys = (*Qwen3ForCausalLM.config_keys, *MOE_KEYS)

    def load_mlp(self, loader: LayerLoader, index: int) -> FeedForward:
        if not has_experts(self.config, index):
            return super().load_mlp(loader, index)
        return load_qwen_moe(loader, self.config, renormalizes=self.config.norm_topk_prob)


def has_experts(config: Any, index: int) -> bool:
    if index in config.mlp_only_layers or not config.num_experts:
        return False
    return bool((index + 1) % config.decoder_sparse_step == 0)


def load_qwen_moe(loader: LayerLoader, config: Any, *, renormalizes: bool) -> SparseMoE:
    shape = ExpertShape(
        num_experts=config.num_experts,
        width=config.hidden_size,
        inner=config.moe_intermediate_size,
    )
    routing = Routing(config.num_experts_per_tok, renormalizes=renormalizes)
    return load_sparse_moe(loader, shape, routing)
