"""Gemma 2: norms before and after each half of a layer, GeGLU, and soft caps."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from tailrace_engine.kv_cache.spec import CacheSpec
from tailrace_engine.layers.attention import Mixer
from tailrace_engine.layers.mlp import FeedForward
from tailrace_engine.layers.norm import NormLayer
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models import family
from tailrace_engine.models.llama import DecoderLayer, LlamaForCausalLM
from tailrace_kernels.ops import Batch, Ops, PagedCache


@dataclass(frozen=True)
class Gemma2DecoderLayer:
    ops: Ops[Any]
    input_layernorm: NormLayer
    self_attn: Mixer
    post_attention_layernorm: NormLayer
    pre_feedforward_layernorm: NormLayer
    mlp: FeedForward
    post_feedforward_layernorm: NormLayer

    @property
    def cache_spec(self) -> CacheSpec:
        return self.self_attn.cache_spec

    def __call__(
        self, residual: Tensor, update: Tensor | None, cache: PagedCache, batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        x = self.input_layernorm(residual, add=update)
        x = self.self_attn(x, cache, batch)
        with self.ops.skip_unneeded(batch.wanted):
            update = self.post_attention_layernorm(x)
            x = self.pre_feedforward_layernorm(residual, add=update)
            x = self.mlp(x, batch)
            return residual, self.post_feedforward_layernorm(x)


class Gemma2ForCausalLM(LlamaForCausalLM):
    config_keys: ClassVar[tuple[str, ...]] = (
        *LlamaForCausalLM.config_keys,
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "hidden_activation",
        "query_pre_attn_scalar",
    )
    allowed_values: ClassVar[family.AllowedValues] = {"hidden_activation": family.TANH_GELU}

    def load_norm(self, loader: LayerLoader, module: str, size: int) -> NormLayer:
        return loader.rms_norm(module, size, self.config.rms_norm_eps, offset=1)

    def load_layer(self, loader: LayerLoader, index: int) -> DecoderLayer:
        width = self.width
        inner = self.config.intermediate_size
        return Gemma2DecoderLayer(
            self.ops,
            input_layernorm=self.load_norm(loader, "input_layernorm", width),
            self_attn=self.load_mixer(loader, index),
            post_attention_layernorm=self.load_norm(loader, "post_attention_layernorm", width),
            pre_feedforward_layernorm=self.load_norm(loader, "pre_feedforward_layernorm", width),
            mlp=loader.within("mlp").gated_mlp(width, inner, activation="geglu"),
            post_feedforward_layernorm=self.load_norm(loader, "post_feedforward_layernorm", width),
        )

    def attention_options(self, loader: LayerLoader, index: int) -> dict[str, Any]:
        return super().attention_options(loader, index) | {
            "scale": self.config.query_pre_attn_scalar**-0.5,
            "soft_cap": self.config.attn_logit_softcapping,
        }

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.ops.scale(self.embed_tokens(token_ids), self.width**0.5)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(hidden)
        cap = self.config.final_logit_softcapping
        return self.ops.soft_cap(logits, cap) if cap else logits
