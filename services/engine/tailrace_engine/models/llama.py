"""Llama, and Mistral, which is a Llama with a sliding window and no biases."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tailrace_engine.layers.attention import Mixer, SelfAttention
from tailrace_engine.layers.mlp import MLP, FeedForward
from tailrace_engine.layers.norm import NormLayer
from tailrace_engine.layers.rope import check_rope
from tailrace_engine.loading.config_keys import ROPE_KEYS, declared_value
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models import family
from tailrace_kernels.ops import Batch, Ops, PagedCache
from tailrace_shared.errors import StartupError


@dataclass(frozen=True)
class LlamaDecoderLayer:
    ops: Ops[Any]
    input_layernorm: NormLayer
    self_attn: Mixer
    post_attention_layernorm: NormLayer
    mlp: FeedForward

    def __call__(
        self, residual: Tensor, update: Tensor | None, cache: PagedCache, batch: Batch
    ) -> Tensor:
        """Each norm first adds the last update to `residual`. Return this layer's last update."""
        x = self.input_layernorm(residual, add=update)
        update = self.self_attn(x, cache, batch)
        with self.ops.skip_unneeded(batch.wanted):
            x = self.post_attention_layernorm(residual, add=update)
            return self.mlp(x, batch)


class LlamaForCausalLM(family.CausalLM):
    config_keys = (
        *ROPE_KEYS,
        "attention_bias",
        "hidden_act",
        "intermediate_size",
        "max_window_layers",
        "mlp_bias",
        "rms_norm_eps",
        "use_sliding_window",
    )

    @staticmethod
    def check_config(config: Any) -> None:
        activation = config.hidden_act
        if activation not in ("silu", "swish"):
            raise StartupError(f"hidden_act {activation!r} is not supported: use a SiLU model")
        check_rope(config.rope_parameters)
        family.check_layer_types(config)

    def __init__(self, config: Any, loader: LayerLoader, max_positions: int) -> None:
        super().__init__(config, loader, max_positions)
        width = config.hidden_size
        eps = config.rms_norm_eps
        self.shape = family.attention_shape(config)
        self.rope = loader.rope(config.rope_parameters, self.shape.head_dim, max_positions)
        self.layers = [
            LlamaDecoderLayer(
                self.ops,
                input_layernorm=layer.rms_norm("input_layernorm", width, eps),
                self_attn=self.load_attention(layer.within("self_attn"), index),
                post_attention_layernorm=layer.rms_norm("post_attention_layernorm", width, eps),
                mlp=self.load_mlp(layer.within("mlp"), index),
            )
            for index, layer in loader.layers("layers", config.num_hidden_layers)
        ]
        self.embed_tokens, self.lm_head = loader.vocabulary(
            "embed_tokens", vocab_size=self.vocab_size, width=width, tied=config.tie_word_embeddings
        )
        self.norm = loader.rms_norm("norm", width, eps)
        self.cache_specs = [layer.self_attn.cache_spec for layer in self.layers]

    def load_attention(self, loader: LayerLoader, index: int) -> Mixer:
        bias = bool(declared_value(self.config, "attention_bias"))
        window = family.sliding_window(self.config, index)
        return SelfAttention(
            loader.qkv_parallel("q_proj", "k_proj", "v_proj", shape=self.shape, bias=bias),
            loader.paged_attention(self.shape, rope=self.rope, sliding_window=window),
            loader.attention_output("o_proj", shape=self.shape, bias=bias),
        )

    def load_mlp(self, loader: LayerLoader, index: int) -> FeedForward:
        width = self.config.hidden_size
        inner = self.config.intermediate_size
        bias = bool(declared_value(self.config, "mlp_bias"))
        return MLP(
            loader.column_parallel(
                "gate_proj", "up_proj", inputs=width, outputs=inner, activation="swiglu", bias=bias
            ),
            loader.row_parallel("down_proj", inputs=inner, outputs=width, bias=bias),
        )

    def forward(self, batch: Batch, caches: Sequence[PagedCache]) -> Tensor:
        residual = self.embed_tokens(batch.token_ids)
        update = None
        for layer, cache, layer_batch in family.each_layer(self.layers, caches, batch):
            update = layer(residual, update, cache, layer_batch)
        return self.norm(residual, add=update)
