"""A layer of Gemma 4, and its parts. They differ from layer to layer and from size to size."""

from typing import Any

import torch
from torch import Tensor

from tailrace_engine.layers.attention import AttentionShape
from tailrace_engine.loading.config_keys import declared_value
from tailrace_engine.loading.expert_loader import ExpertShape, load_experts
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.loading.rounding import Role
from tailrace_engine.models import family
from tailrace_kernels.ops import Batch, PagedCache
from tailrace_kernels.params import ImageAttention, Rope, Routing


def shares_kv(config: Any, index: int) -> bool:
    """The last layers compute no keys or values. They read the latest cache of their own type."""
    return bool(index >= config.num_hidden_layers - config.num_kv_shared_layers)


def image_attention(config: Any, index: int) -> ImageAttention:
    if config.use_bidirectional_attention != "vision":
        return "causal"
    if config.model_type == "gemma4_unified_text":
        return "whole"
    return "ahead" if config.layer_types[index] == "sliding_attention" else "causal"


class Gemma4Attention:
    def __init__(self, config: Any, loader: LayerLoader, index: int, rope: Rope | None) -> None:
        own = config.per_layer_config[index]
        head_dim = own.head_dim
        shape = AttentionShape(
            hidden_size=config.hidden_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=own.num_key_value_heads,
            head_dim=head_dim,
        )
        eps = config.rms_norm_eps
        parts = [loader.head_part("q_proj", shape.num_heads, head_dim)]
        norms = {"q_norm": loader.rms_norm("q_norm", head_dim, eps)}
        if shares_kv(config, index):
            loader.leave_out("k_proj", "v_proj", "k_norm")
        else:
            parts.append(loader.head_part("k_proj", shape.num_kv_heads, head_dim))
            if not (config.attention_k_eq_v and config.layer_types[index] == "full_attention"):
                parts.append(loader.head_part("v_proj", shape.num_kv_heads, head_dim))
            norms["k_norm"] = loader.rms_norm("k_norm", head_dim, eps)
            norms["v_norm"] = loader.norm(torch.ones(head_dim), eps)

        self.ops = loader.ops
        self.widths = [part.height for part in parts]
        self.qkv_proj = loader.fused(
            *parts, inputs=shape.hidden_size, bias=config.attention_bias, role=Role.QKV_OR_UP
        )
        self.attention = loader.paged_attention(
            shape,
            scale=1.0,
            rope=rope,
            sliding_window=family.sliding_window(config, index),
            image_attention=image_attention(config, index),
            **norms,
        )
        self.o_proj = loader.attention_output("o_proj", shape=shape, bias=config.attention_bias)
        self.cache_spec = None if shares_kv(config, index) else self.attention.cache_spec

    def __call__(self, x: Tensor, cache: PagedCache, batch: Batch) -> Tensor:
        # Only keys and values are needed of the tokens that are not wanted.
        with self.ops.skip_unneeded(None if self.cache_spec else batch.wanted):
            q, *kv = self.qkv_proj(x, batch).split(self.widths, dim=1)
        k = kv[0] if kv else None
        v = kv[-1] if kv else None  # with K = V, one projection gives both
        with self.ops.skip_unneeded(batch.wanted):
            x = self.attention(q, k, v, cache, batch)
            return self.o_proj(x, batch)


class Gemma4MoE:
    """Experts that run beside the dense MLP."""

    def __init__(self, config: Any, loader: LayerLoader) -> None:
        width = config.hidden_size
        eps = config.rms_norm_eps
        shape = ExpertShape(
            num_experts=config.num_experts,
            width=width,
            inner=config.moe_intermediate_size,
            activation="geglu",
        )
        scales = loader.floats("router.per_expert_scale", shape.num_experts)
        routing = Routing(config.top_k_experts, scales=scales)
        self.ops = loader.ops
        self.router_norm = loader.norm(loader.floats("router.scale", width) * width**-0.5, eps)
        self.router = loader.router("router.proj", inputs=width, outputs=shape.num_experts)
        self.pre_norm = loader.rms_norm("pre_feedforward_layernorm_2", width, eps)
        self.experts = load_experts(loader.within("experts"), shape, routing)
        self.post_norm = loader.rms_norm("post_feedforward_layernorm_2", width, eps)
        self.dense_norm = loader.rms_norm("post_feedforward_layernorm_1", width, eps)

    def __call__(self, residual: Tensor, dense_output: Tensor, batch: Batch) -> Tensor:
        router_logits = self.router(self.router_norm(residual), batch)
        x = self.experts(self.pre_norm(residual), router_logits)
        return self.ops.add(self.dense_norm(dense_output), self.post_norm(x))


class PerLayerInput:
    """Adds a token's own small embedding for this layer, through a gate."""

    def __init__(self, config: Any, loader: LayerLoader) -> None:
        width = config.hidden_size
        inner = config.hidden_size_per_layer_input
        self.ops = loader.ops
        self.gate = loader.replicated(
            "per_layer_input_gate", inputs=width, outputs=inner, activation="gelu"
        )
        self.projection = loader.replicated("per_layer_projection", inputs=inner, outputs=width)
        self.norm = loader.rms_norm("post_per_layer_input_norm", width, config.rms_norm_eps)

    def __call__(self, hidden: Tensor, embedding: Tensor, batch: Batch) -> Tensor:
        x = self.ops.gate(embedding, self.gate(hidden, batch), "none")
        return self.norm(self.projection(x, batch))


class Gemma4DecoderLayer:
    def __init__(self, config: Any, loader: LayerLoader, index: int, rope: Rope | None) -> None:
        width = config.hidden_size
        eps = config.rms_norm_eps
        inner = config.intermediate_size
        if config.use_double_wide_mlp and shares_kv(config, index):
            inner *= 2
        self.ops = loader.ops
        self.layer_type: str = config.layer_types[index]
        self.input_layernorm = loader.rms_norm("input_layernorm", width, eps)
        self.self_attn = Gemma4Attention(config, loader.within("self_attn"), index, rope)
        self.cache_spec = self.self_attn.cache_spec
        self.post_attention_layernorm = loader.rms_norm("post_attention_layernorm", width, eps)
        self.pre_feedforward_layernorm = loader.rms_norm("pre_feedforward_layernorm", width, eps)
        self.mlp = loader.within("mlp").gated_mlp(width, inner, activation="geglu")
        self.moe = Gemma4MoE(config, loader) if declared_value(config, "enable_moe_block") else None
        self.post_feedforward_layernorm = loader.rms_norm("post_feedforward_layernorm", width, eps)
        self.per_layer_input = None
        if declared_value(config, "hidden_size_per_layer_input"):
            self.per_layer_input = PerLayerInput(config, loader)
        self.layer_scalar = float(loader.weights.floats(f"{loader.prefix}layer_scalar", 1))

    def __call__(
        self, residual: Tensor, embedding: Tensor | None, cache: PagedCache, batch: Batch
    ) -> Tensor:
        x = self.self_attn(self.input_layernorm(residual), cache, batch)
        with self.ops.skip_unneeded(batch.wanted):
            update = self.post_attention_layernorm(x)
            x = self.pre_feedforward_layernorm(residual, add=update)
            x = self.mlp(x, batch)
            if self.moe:
                x = self.moe(residual, x, batch)
            update = self.post_feedforward_layernorm(x)
            if self.per_layer_input and embedding is not None:
                residual = self.ops.add(residual, update)
                update = self.per_layer_input(residual, embedding, batch)
            return self.ops.scale(residual, self.layer_scalar, add=update)
