"""Gemma 4: shared KV, K = V, wider heads in full attention, per-layer embeddings, and experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tailrace_engine.layers.embedding import overlay_images
from tailrace_engine.loading.config_keys import ROPE_KEYS, declared_value
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.loading.rounding import Role
from tailrace_engine.models import family
from tailrace_engine.models.gemma4_layer import Gemma4DecoderLayer
from tailrace_kernels.ops import Batch, PagedCache
from tailrace_shared.errors import StartupError

PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}


class PerLayerEmbeddings:
    """Makes a small embedding for each layer, from a table and from the token's main embedding."""

    def __init__(self, config: Any, loader: LayerLoader) -> None:
        self.ops = loader.ops
        self.width = config.hidden_size
        self.size = config.hidden_size_per_layer_input
        num_layers = config.num_hidden_layers
        total = num_layers * self.size
        count = config.vocab_size_per_layer_input
        self.table = loader.embedding(
            "embed_tokens_per_layer", count=count, width=total, role=Role.VOCABULARY
        )
        self.projection = loader.replicated(
            "per_layer_model_projection", inputs=self.width, outputs=total
        )
        norm_weight = loader.floats("per_layer_projection_norm.weight", self.size).repeat(
            num_layers
        )
        self.norm = loader.norm(norm_weight, config.rms_norm_eps, group_size=self.size)

    def __call__(self, embedded: Tensor, batch: Batch) -> Sequence[Tensor]:
        ops = self.ops
        from_table = ops.scale(self.table(batch.token_ids), self.size**0.5)
        projected = ops.scale(self.projection(embedded, batch), self.width**-0.5)
        combined = ops.scale(self.norm(projected), 2**-0.5, add=from_table)
        return torch.split(combined, self.size, dim=1)


class Gemma4ForCausalLM(family.CausalLM):
    config_keys = (
        *ROPE_KEYS,
        "attention_bias",
        "attention_k_eq_v",
        "enable_moe_block",
        "final_logit_softcapping",
        "global_head_dim",
        "hidden_activation",
        "hidden_size_per_layer_input",
        "intermediate_size",
        "moe_intermediate_size",
        "num_experts",
        "num_global_key_value_heads",
        "num_kv_shared_layers",
        "per_layer_config",
        "rms_norm_eps",
        "top_k_experts",
        "use_bidirectional_attention",
        "use_double_wide_mlp",
        "vocab_size_per_layer_input",
    )
    allowed_values = {
        "hidden_activation": family.TANH_GELU,
        "use_bidirectional_attention": (None, "vision"),  # with "vision", text is still causal
    }
    has_rope_per_layer_type = True

    @classmethod
    def check_config(cls, config: Any) -> None:
        super().check_config(config)
        others = set(config.per_layer_attributes or ()) - PER_LAYER_KEYS
        if others:
            raise StartupError(f"per_layer_config sets {min(others)}, which is not supported")
        num_own = max(0, config.num_hidden_layers - config.num_kv_shared_layers)
        if set(config.layer_types[:num_own]) != set(config.layer_types):
            raise StartupError(
                f"num_kv_shared_layers {config.num_kv_shared_layers} is not supported: each type "
                "of layer needs one that computes keys and values"
            )
        has_table = declared_value(config, "hidden_size_per_layer_input")
        if has_table and config.vocab_size_per_layer_input < config.vocab_size:
            raise StartupError("vocab_size_per_layer_input must be at least vocab_size")

    def __init__(self, config: Any, loader: LayerLoader, max_positions: int) -> None:
        super().__init__(config, loader, max_positions)
        width = config.hidden_size
        ropes = loader.ropes(config, max_positions)
        self.layers = [
            Gemma4DecoderLayer(config, layer, index, ropes[index])
            for index, layer in loader.layers("layers", config.num_hidden_layers)
        ]
        self.embed_tokens, self.lm_head = loader.vocabulary(
            "embed_tokens", vocab_size=self.vocab_size, width=width, tied=config.tie_word_embeddings
        )
        self.per_layer_embeddings = None
        if declared_value(config, "hidden_size_per_layer_input"):
            self.per_layer_embeddings = PerLayerEmbeddings(config, loader)
        self.norm = loader.rms_norm("norm", width, config.rms_norm_eps)
        self.cache_specs = family.cache_specs(self.layers)
        loader.leave_out("vision_tower", "embed_vision", "vision_embedder")
        loader.leave_out("audio_tower", "embed_audio")

    def forward(self, batch: Batch, caches: Sequence[PagedCache]) -> Tensor:
        hidden = self.ops.scale(self.embed_tokens(batch.token_ids), self.config.hidden_size**0.5)
        hidden = overlay_images(self.ops, hidden, batch)
        embeddings: Sequence[Tensor | None] = [None] * len(self.layers)
        if self.per_layer_embeddings:
            embeddings = self.per_layer_embeddings(hidden, batch)
        latest_cache = {}  # by type of layer
        layers = family.each_layer(self.layers, caches, batch)
        for (layer, cache, layer_batch), embedding in zip(layers, embeddings, strict=True):
            if cache:
                latest_cache[layer.layer_type] = cache
            hidden = layer(hidden, embedding, latest_cache[layer.layer_type], layer_batch)
        return self.norm(hidden)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(hidden)
        cap = self.config.final_logit_softcapping
        return self.ops.soft_cap(logits, cap) if cap else logits
