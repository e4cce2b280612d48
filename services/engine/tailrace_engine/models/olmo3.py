"""OLMo 3: norms after attention and the MLP instead of before, and over the whole of Q and K."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tailrace_engine.kv_cache.spec import CacheSpec
from tailrace_engine.layers.attention import Mixer, SelfAttention
from tailrace_engine.layers.mlp import FeedForward
from tailrace_engine.layers.norm import NormLayer
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models.llama import DecoderLayer, LlamaForCausalLM
from tailrace_kernels.ops import Batch, Ops, PagedCache


@dataclass(frozen=True)
class Olmo3Attention(SelfAttention):
    q_norm: NormLayer
    k_norm: NormLayer

    def __call__(self, x: Tensor, cache: PagedCache, batch: Batch) -> Tensor:
        q, k, v = self.attention.split(self.qkv_proj(x, batch))
        q = self.q_norm(q)
        k = self.k_norm(k)
        with self.attention.ops.skip_unneeded(batch.wanted):
            x = self.attention(q, k, v, cache, batch)
            return self.o_proj(x, batch)


@dataclass(frozen=True)
class Olmo3DecoderLayer:
    ops: Ops[Any]
    self_attn: Mixer
    post_attention_layernorm: NormLayer
    mlp: FeedForward
    post_feedforward_layernorm: NormLayer

    @property
    def cache_spec(self) -> CacheSpec:
        return self.self_attn.cache_spec

    def __call__(
        self, residual: Tensor, update: Tensor | None, cache: PagedCache, batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        if update is not None:
            residual = self.ops.add(residual, update)
        x = self.self_attn(residual, cache, batch)
        with self.ops.skip_unneeded(batch.wanted):
            residual = self.ops.add(residual, self.post_attention_layernorm(x))
            x = self.mlp(residual, batch)
            return residual, self.post_feedforward_layernorm(x)


class Olmo3ForCausalLM(LlamaForCausalLM):
    has_rope_per_layer_type = True

    def load_layer(self, loader: LayerLoader, index: int) -> DecoderLayer:
        width = self.width
        return Olmo3DecoderLayer(
            self.ops,
            self_attn=self.load_mixer(loader, index),
            post_attention_layernorm=self.load_norm(loader, "post_attention_layernorm", width),
            mlp=self.load_mlp(loader.within("mlp"), index),
            post_feedforward_layernorm=self.load_norm(loader, "post_feedforward_layernorm", width),
        )

    def load_attention(self, loader: LayerLoader, index: int) -> Mixer:
        self.shard.refuse("OLMo 3, whose norms of Q and K span all heads")
        shape = self.shape
        bias = self.config.attention_bias
        return Olmo3Attention(
            loader.qkv_parallel("q_proj", "k_proj", "v_proj", shape=shape, bias=bias),
            loader.paged_attention(shape, **self.attention_options(loader, index)),
            loader.attention_output("o_proj", shape=shape, bias=bias),
            q_norm=self.load_norm(loader, "q_norm", shape.num_heads * shape.head_dim),
            k_norm=self.load_norm(loader, "k_norm", shape.num_kv_heads * shape.head_dim),
        )
