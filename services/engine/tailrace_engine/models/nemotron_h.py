"""Nemotron-H and Nemotron 3: each block is one of Mamba2, attention, an MLP and experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tailrace_engine.kv_cache.spec import CacheSpec
from tailrace_engine.layers.attention import Mixer, SelfAttention
from tailrace_engine.layers.experts import Experts, WithSharedExpert
from tailrace_engine.layers.linear import Linear
from tailrace_engine.layers.mlp import MLP, FeedForward
from tailrace_engine.layers.norm import NormLayer
from tailrace_engine.loading import expert_loader
from tailrace_engine.loading.expert_loader import ExpertShape
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.loading.rounding import Role
from tailrace_engine.models import family
from tailrace_engine.models.mamba2 import Mamba2Config, load_mamba2
from tailrace_kernels.ops import Batch


@dataclass(frozen=True)
class MixerBlock:
    norm: NormLayer
    mixer: Mixer

    @property
    def cache_spec(self) -> CacheSpec:
        return self.mixer.cache_spec

    def __call__(self, residual: Tensor, update: Tensor | None, cache: Any, batch: Batch) -> Tensor:
        return self.mixer(self.norm(residual, add=update), cache, batch)


@dataclass(frozen=True)
class FeedForwardBlock:
    norm: NormLayer
    mixer: FeedForward
    cache_spec = None

    def __call__(self, residual: Tensor, update: Tensor | None, cache: Any, batch: Batch) -> Tensor:
        with self.norm.ops.skip_unneeded(batch.wanted):
            return self.mixer(self.norm(residual, add=update), batch)


@dataclass(frozen=True)
class LatentMoE:
    """Experts that work on a narrower projection of the hidden state."""

    gate: Linear
    fc1_latent_proj: Linear
    experts: Experts
    fc2_latent_proj: Linear

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        latent = self.experts(self.fc1_latent_proj(x, batch), self.gate(x, batch))
        return self.fc2_latent_proj(latent, batch)


class NemotronHForCausalLM(family.CausalLM):
    config_keys = (
        *expert_loader.SIGMOID_ROUTING_KEYS,
        *("attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias", "use_conv_bias"),
        *("conv_kernel", "expand", "mamba_head_dim", "mamba_num_heads", "n_groups"),
        *("hybrid_override_pattern", "layers_block_type", "num_nextn_predict_layers"),
        *("intermediate_size", "layer_norm_epsilon", "mamba_hidden_act", "mlp_hidden_act"),
        *("moe_intermediate_size", "moe_latent_size", "moe_shared_expert_intermediate_size"),
        *("n_shared_experts", "ssm_state_size", "time_step_limit"),
    )
    # Transformers' model has the last three as options, but does not apply them.
    allowed_values = {
        "mamba_hidden_act": family.SILU,
        "mlp_hidden_act": ("relu2",),
        "attention_bias": (False,),
        "mamba_proj_bias": (False,),
        "n_shared_experts": (1,),
    }
    layer_types = ("linear_attention", "full_attention", "mlp", "moe")

    def __init__(self, config: Any, loader: LayerLoader, max_positions: int) -> None:
        super().__init__(config, loader, max_positions)
        self.width: int = config.hidden_size
        self.layers = [
            self.load_block(block, config.layer_types[index])
            for index, block in loader.layers("layers", config.num_hidden_layers)
        ]
        tied = config.tie_word_embeddings
        self.embeddings, self.lm_head = loader.vocabulary(
            "embeddings", vocab_size=self.vocab_size, width=self.width, tied=tied
        )
        self.norm_f = loader.rms_norm("norm_f", self.width, config.layer_norm_epsilon)
        self.cache_specs = family.cache_specs(self.layers)

    def load_block(self, loader: LayerLoader, layer_type: str) -> MixerBlock | FeedForwardBlock:
        norm = loader.rms_norm("norm", self.width, self.config.layer_norm_epsilon)
        mixer = loader.within("mixer")
        if layer_type == "linear_attention":
            return MixerBlock(norm, self.load_mamba(mixer))
        if layer_type == "full_attention":
            return MixerBlock(norm, self.load_attention(mixer))
        if layer_type == "mlp":
            return FeedForwardBlock(norm, self.load_mlp(mixer, self.config.intermediate_size))
        inner = self.config.moe_shared_expert_intermediate_size
        shared = self.load_mlp(mixer.within("shared_experts"), inner)
        return FeedForwardBlock(norm, WithSharedExpert(self.ops, self.load_moe(mixer), shared))

    def load_mamba(self, loader: LayerLoader) -> Mixer:
        config = self.config
        mamba = Mamba2Config(
            width=self.width,
            num_heads=config.mamba_num_heads,
            head_dim=config.mamba_head_dim,
            num_groups=config.n_groups,
            state_dim=config.ssm_state_size,
            conv_taps=config.conv_kernel,
            conv_bias=config.use_conv_bias,
            proj_bias=config.use_bias,
            step_limits=config.time_step_limit,
            eps=config.layer_norm_epsilon,
        )
        return load_mamba2(loader, mamba)

    def load_attention(self, loader: LayerLoader) -> Mixer:
        """It has no RoPE, because the Mamba2 blocks tell the tokens' order."""
        shape = family.attention_shape(self.config)
        return SelfAttention(
            loader.qkv_parallel("q_proj", "k_proj", "v_proj", shape=shape, bias=False),
            loader.paged_attention(shape),
            loader.attention_output("o_proj", shape=shape, bias=False),
        )

    def load_mlp(self, loader: LayerLoader, inner: int) -> FeedForward:
        bias = self.config.mlp_bias
        return MLP(
            loader.column_parallel(
                "up_proj", inputs=self.width, outputs=inner, activation="relu2", bias=bias
            ),
            loader.row_parallel(
                "down_proj", inputs=inner, outputs=self.width, bias=bias, role=Role.DOWN
            ),
        )

    def load_moe(self, loader: LayerLoader) -> FeedForward:
        config = self.config
        latent = config.moe_latent_size
        shape = ExpertShape(
            num_experts=config.n_routed_experts,
            width=latent or self.width,
            inner=config.moe_intermediate_size,
            activation="relu2",
        )
        routing = expert_loader.load_sigmoid_routing(loader, config)
        if not latent:
            return expert_loader.load_sparse_moe(loader, shape, routing)
        bias = config.mlp_bias
        return LatentMoE(
            loader.router("gate", inputs=self.width, outputs=shape.num_experts),
            loader.replicated("fc1_latent_proj", inputs=self.width, outputs=latent, bias=bias),
            expert_loader.load_experts(loader.within("experts"), shape, routing),
            loader.replicated("fc2_latent_proj", inputs=latent, outputs=self.width, bias=bias),
        )

    def forward(self, batch: Batch, caches: Sequence[Any]) -> Tensor:
        residual = self.embeddings(batch.token_ids)
        update = None
        for block, cache, block_batch in family.each_layer(self.layers, caches, batch):
            update = block(residual, update, cache, block_batch)
        return self.norm_f(residual, add=update)
