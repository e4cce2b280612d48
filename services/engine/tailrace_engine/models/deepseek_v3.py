"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and experts beside a shared one."""

from typing import Any

from tailrace_engine.layers.attention import Mixer
from tailrace_engine.layers.experts import WithSharedExpert
from tailrace_engine.layers.mlp import FeedForward
from tailrace_engine.loading import expert_loader
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models.latent_attention import LatentAttention
from tailrace_engine.models.llama import LlamaForCausalLM


class DeepseekV3ForCausalLM(LlamaForCausalLM):
    config_keys = (
        *LlamaForCausalLM.config_keys,
        *expert_loader.SIGMOID_ROUTING_KEYS,
        "first_k_dense_replace",
        "kv_lora_rank",
        "mlp_layer_types",
        "moe_intermediate_size",
        "n_shared_experts",
        "num_mtp_layers",
        "num_nextn_predict_layers",
        "q_lora_rank",
        "qk_head_dim",
        "qk_nope_head_dim",
        "qk_rope_head_dim",
        "rope_interleave",
        "v_head_dim",
    )
    layer_types = ("full_attention",)

    def __init__(self, config: Any, loader: LayerLoader, max_positions: int) -> None:
        super().__init__(config, loader, max_positions)
        # The heads for multi-token prediction are stored as further layers.
        for extra in range(getattr(config, "num_nextn_predict_layers", 1)):
            loader.leave_out(f"layers.{config.num_hidden_layers + extra}")

    def has_experts(self, index: int) -> bool:
        return bool(index >= self.config.first_k_dense_replace)

    def load_attention(self, loader: LayerLoader, index: int) -> Mixer:
        return LatentAttention(self.config, loader, self.ropes[index])

    def load_mlp(self, loader: LayerLoader, index: int) -> FeedForward:
        if not self.has_experts(index):
            return super().load_mlp(loader, index)
        config = self.config
        inner = config.moe_intermediate_size
        shape = expert_loader.ExpertShape(
            num_experts=config.n_routed_experts, width=self.width, inner=inner
        )
        routing = expert_loader.load_sigmoid_routing(loader, config)
        routed = expert_loader.load_sparse_moe(loader, shape, routing)
        if not config.n_shared_experts:
            loader.leave_out("shared_experts")
            return routed
        shared_inner = inner * config.n_shared_experts
        shared = loader.within("shared_experts").gated_mlp(self.width, shared_inner)
        return WithSharedExpert(self.ops, routed, shared)


class Glm4MoeLiteForCausalLM(DeepseekV3ForCausalLM):
    def has_experts(self, index: int) -> bool:
        return bool(self.config.mlp_layer_types[index] == "sparse")
