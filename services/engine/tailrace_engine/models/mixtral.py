"""Mixtral: a Mistral with experts in place of its MLPs."""

from tailrace_engine.layers.mlp import FeedForward
from tailrace_engine.loading.expert_loader import ExpertShape, load_sparse_moe
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models.llama import LlamaForCausalLM
from tailrace_kernels.params import Routing


class MixtralForCausalLM(LlamaForCausalLM):
    config_keys = (*LlamaForCausalLM.config_keys, "num_experts_per_tok", "num_local_experts")
    tensor_renames = {
        ".block_sparse_moe.": ".mlp.",
        ".w1.": ".gate_proj.",
        ".w2.": ".down_proj.",
        ".w3.": ".up_proj.",
    }

    def load_mlp(self, loader: LayerLoader, index: int) -> FeedForward:
        config = self.config
        shape = ExpertShape(
            num_experts=config.num_local_experts, width=self.width, inner=config.intermediate_size
        )
        return load_sparse_moe(loader, shape, Routing(config.num_experts_per_tok))
