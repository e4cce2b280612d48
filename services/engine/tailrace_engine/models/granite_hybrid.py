"""Granite 4: Mamba2 or attention in each layer, and a shared MLP beside any experts."""

from collections.abc import Sequence
from math import inf

from tailrace_engine.layers.attention import Mixer
from tailrace_engine.layers.experts import WithSharedExpert
from tailrace_engine.layers.mlp import FeedForward
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models import family
from tailrace_engine.models.granite import GraniteMoeForCausalLM
from tailrace_engine.models.mamba2 import Mamba2Config, load_mamba2
from tailrace_kernels.params import Rope


class GraniteMoeHybridForCausalLM(GraniteMoeForCausalLM):
    config_keys = (
        *GraniteMoeForCausalLM.config_keys,
        "mamba_conv_bias",
        "mamba_d_conv",
        "mamba_d_head",
        "mamba_d_state",
        "mamba_expand",
        "mamba_n_groups",
        "mamba_n_heads",
        "mamba_proj_bias",
        "position_embedding_type",
        "shared_intermediate_size",
        "time_step_limit",
    )
    allowed_values = {"hidden_act": family.SILU, "position_embedding_type": ("rope", "nope", None)}
    layer_types = ("linear_attention", "full_attention")

    def load_ropes(self, loader: LayerLoader) -> Sequence[Rope | None]:
        if self.config.position_embedding_type == "rope":
            return super().load_ropes(loader)
        return [None] * len(self.config.layer_types)

    def load_mixer(self, loader: LayerLoader, index: int) -> Mixer:
        config = self.config
        if config.layer_types[index] == "full_attention":
            return super().load_mixer(loader, index)
        mamba = Mamba2Config(
            width=self.width,
            num_heads=config.mamba_n_heads,
            head_dim=config.mamba_d_head,
            num_groups=config.mamba_n_groups,
            state_dim=config.mamba_d_state,
            conv_taps=config.mamba_d_conv,
            conv_bias=config.mamba_conv_bias,
            proj_bias=config.mamba_proj_bias,
            step_limits=config.time_step_limit or (0.0, inf),
            eps=config.rms_norm_eps,
        )
        return load_mamba2(loader.within("mamba"), mamba)

    def load_feed_forward(self, loader: LayerLoader, index: int) -> FeedForward:
        inner = self.config.shared_intermediate_size
        mlp = loader.within("shared_mlp")
        if f"{mlp.prefix}gate_proj.weight" in loader.weights:  # as in a GGUF file
            shared = mlp.gated_mlp(self.width, inner)
        else:
            shared = mlp.gated_mlp(self.width, inner, names=("input_linear", "output_linear"))
        if not self.config.num_local_experts:
            return shared
        return WithSharedExpert(self.ops, super().load_feed_forward(loader, index), shared)
