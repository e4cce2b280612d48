"""Llama, and Mistral, which is a Llama with a sliding window and no biases.

Most other families are subclasses, which replace some of the `load_` methods.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from torch import Tensor

from tailrace_engine.kv_cache.spec import CacheSpec
from tailrace_engine.layers.attention import Mixer, SelfAttention
from tailrace_engine.layers.embedding import overlay_images
from tailrace_engine.layers.mlp import FeedForward
from tailrace_engine.layers.norm import NormLayer
from tailrace_engine.loading.config_keys import ROPE_KEYS, declared_value
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models import family
from tailrace_kernels.ops import Batch, Ops
from tailrace_kernels.params import Rope


class DecoderLayer(family.HasCacheSpec, Protocol):
    def __call__(
        self, residual: Tensor, update: Tensor | None, cache: Any, batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        """The hidden state is `residual + update`, in and out. The next norm does the addition."""


@dataclass(frozen=True)
class LlamaDecoderLayer:
    ops: Ops[Any]
    input_layernorm: NormLayer
    self_attn: Mixer
    post_attention_layernorm: NormLayer
    mlp: FeedForward

    @property
    def cache_spec(self) -> CacheSpec:
        return self.self_attn.cache_spec

    def __call__(
        self, residual: Tensor, update: Tensor | None, cache: Any, batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        x = self.input_layernorm(residual, add=update)
        update = self.self_attn(x, cache, batch)
        with self.ops.skip_unneeded(batch.wanted):
            x = self.post_attention_layernorm(residual, add=update)
            return residual, self.mlp(x, batch)


class LlamaForCausalLM(family.CausalLM):
    config_keys: ClassVar[tuple[str, ...]] = (
        *ROPE_KEYS,
        "attention_bias",
        "hidden_act",
        "intermediate_size",
        "max_window_layers",
        "mlp_bias",
        "rms_norm_eps",
        "use_sliding_window",
    )
    allowed_values: ClassVar[family.AllowedValues] = {"hidden_act": family.SILU}

    def __init__(self, config: Any, loader: LayerLoader, max_positions: int) -> None:
        super().__init__(config, loader, max_positions)
        self.width: int = config.hidden_size
        self.shape = family.attention_shape(config)
        self.ropes = self.load_ropes(loader)
        self.layers = [
            self.load_layer(layer, index)
            for index, layer in loader.layers("layers", config.num_hidden_layers)
        ]
        self.embed_tokens, self.lm_head = loader.vocabulary(
            "embed_tokens",
            vocab_size=self.vocab_size,
            width=self.width,
            tied=config.tie_word_embeddings,
        )
        self.norm = self.load_norm(loader, "norm", self.width)
        self.cache_specs = family.cache_specs(self.layers)

    def load_ropes(self, loader: LayerLoader) -> Sequence[Rope | None]:
        return loader.ropes(self.config, self.max_positions)

    def load_norm(self, loader: LayerLoader, module: str, size: int) -> NormLayer:
        return loader.rms_norm(module, size, self.config.rms_norm_eps)

    def load_layer(self, loader: LayerLoader, index: int) -> DecoderLayer:
        return LlamaDecoderLayer(
            self.ops,
            input_layernorm=self.load_norm(loader, "input_layernorm", self.width),
            self_attn=self.load_mixer(loader, index),
            post_attention_layernorm=self.load_norm(loader, "post_attention_layernorm", self.width),
            mlp=self.load_mlp(loader.within("mlp"), index),
        )

    def load_mixer(self, loader: LayerLoader, index: int) -> Mixer:
        """A hybrid family chooses here between attention and a recurrent layer."""
        return self.load_attention(loader.within("self_attn"), index)

    def load_attention(self, loader: LayerLoader, index: int) -> Mixer:
        bias = bool(declared_value(self.config, "attention_bias"))
        return SelfAttention(
            loader.qkv_parallel("q_proj", "k_proj", "v_proj", shape=self.shape, bias=bias),
            loader.paged_attention(self.shape, **self.attention_options(loader, index)),
            loader.attention_output("o_proj", shape=self.shape, bias=bias),
        )

    def attention_options(self, loader: LayerLoader, index: int) -> dict[str, Any]:
        """Return the keywords for `LayerLoader.paged_attention`."""
        window = family.sliding_window(self.config, index)
        return {"rope": self.ropes[index], "sliding_window": window}

    def load_mlp(self, loader: LayerLoader, index: int) -> FeedForward:
        bias = bool(declared_value(self.config, "mlp_bias"))
        return loader.gated_mlp(self.width, self.config.intermediate_size, bias=bias)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embed_tokens(token_ids)

    def forward(self, batch: Batch, caches: Sequence[Any]) -> Tensor:
        residual = overlay_images(self.ops, self.embed(batch.token_ids), batch)
        update = None
        for layer, cache, layer_batch in family.each_layer(self.layers, caches, batch):
            residual, update = layer(residual, update, cache, layer_batch)
        return self.norm(residual, add=update)
