"""Granite 3, dense or with experts: a Llama with four constant multipliers."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from tailrace_engine.layers.mlp import FeedForward
from tailrace_engine.loading.expert_loader import ExpertShape, load_sparse_moe
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models.llama import DecoderLayer, LlamaDecoderLayer, LlamaForCausalLM
from tailrace_kernels.ops import Batch
from tailrace_kernels.params import Routing


@dataclass(frozen=True)
class GraniteDecoderLayer(LlamaDecoderLayer):
    residual_multiplier: float

    def __call__(
        self, residual: Tensor, update: Tensor | None, cache: Any, batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        x = self.input_layernorm(residual, add=update)
        update = self.ops.scale(self.self_attn(x, cache, batch), self.residual_multiplier)
        with self.ops.skip_unneeded(batch.wanted):
            x = self.post_attention_layernorm(residual, add=update)
            return residual, self.ops.scale(self.mlp(x, batch), self.residual_multiplier)


class GraniteForCausalLM(LlamaForCausalLM):
    config_keys: ClassVar[tuple[str, ...]] = (
        *LlamaForCausalLM.config_keys,
        "attention_multiplier",
        "embedding_multiplier",
        "logits_scaling",
        "residual_multiplier",
    )

    def load_layer(self, loader: LayerLoader, index: int) -> DecoderLayer:
        return GraniteDecoderLayer(
            self.ops,
            input_layernorm=self.load_norm(loader, "input_layernorm", self.width),
            self_attn=self.load_mixer(loader, index),
            post_attention_layernorm=self.load_norm(loader, "post_attention_layernorm", self.width),
            mlp=self.load_feed_forward(loader, index),
            residual_multiplier=self.config.residual_multiplier,
        )

    def load_feed_forward(self, loader: LayerLoader, index: int) -> FeedForward:
        return self.load_mlp(loader.within("mlp"), index)

    def attention_options(self, loader: LayerLoader, index: int) -> dict[str, Any]:
        return super().attention_options(loader, index) | {
            "scale": self.config.attention_multiplier
        }

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.ops.scale(self.embed_tokens(token_ids), self.config.embedding_multiplier)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.ops.scale(self.lm_head(hidden), 1 / self.config.logits_scaling)


class GraniteMoeForCausalLM(GraniteForCausalLM):
    config_keys: ClassVar[tuple[str, ...]] = (
        *GraniteForCausalLM.config_keys,
        "num_experts_per_tok",
        "num_local_experts",
    )
    tensor_renames = {
        "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
        "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
        "block_sparse_moe.router.layer.": "block_sparse_moe.router.",
    }

    def load_feed_forward(self, loader: LayerLoader, index: int) -> FeedForward:
        config = self.config
        shape = ExpertShape(
            num_experts=config.num_local_experts, width=self.width, inner=config.intermediate_size
        )
        routing = Routing(config.num_experts_per_tok)
        return load_sparse_moe(loader.within("block_sparse_moe"), shape, routing, router="router")
