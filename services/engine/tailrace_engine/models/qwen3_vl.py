"""The language model of Qwen3-VL: a Qwen3 with mRoPE, whose first layers add image features."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from tailrace_engine.layers.embedding import overlay_images
from tailrace_engine.layers.mlp import FeedForward
from tailrace_engine.layers.rope import with_mrope
from tailrace_engine.loading.config_keys import MROPE_KEYS
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models import family
from tailrace_engine.models.qwen3 import Qwen3ForCausalLM
from tailrace_engine.models.qwen3_moe import MOE_KEYS, has_experts, load_qwen_moe
from tailrace_kernels.ops import Batch
from tailrace_kernels.params import Rope


class Qwen3VLForCausalLM(Qwen3ForCausalLM):
    config_keys: ClassVar[tuple[str, ...]] = (*Qwen3ForCausalLM.config_keys, *MROPE_KEYS)

    def __init__(self, config: Any, loader: LayerLoader, max_positions: int) -> None:
        super().__init__(config, loader, max_positions)
        loader.leave_out("visual")

    def load_ropes(self, loader: LayerLoader) -> Sequence[Rope | None]:
        sections = self.config.rope_parameters.get("mrope_section", [24, 20, 20])
        return with_mrope(super().load_ropes(loader), sections, is_interleaved=True)

    def forward(self, batch: Batch, caches: Sequence[Any]) -> Tensor:
        residual = overlay_images(self.ops, self.embed(batch.token_ids), batch)
        deepstack: list[Tensor] = []
        if batch.image_features is not None:
            _, *deepstack = batch.image_features.split(self.width, dim=1)
        update = None
        for layer, cache, layer_batch in family.each_layer(self.layers, caches, batch):
            residual, update = layer(residual, update, cache, layer_batch)
            if deepstack:
                residual = self.ops.add(residual, deepstack.pop(0))
        return self.norm(residual, add=update)


class Qwen3VLMoeForCausalLM(Qwen3VLForCausalLM):
    config_keys = (*Qwen3VLForCausalLM.config_keys, *MOE_KEYS)

    def load_mlp(self, loader: LayerLoader, index: int) -> FeedForward:
        if not has_experts(self.config, index):
            return super().load_mlp(loader, index)
        loader = replace(loader, transposed=self.are_experts_transposed(loader))
        return load_qwen_moe(loader, self.config, renormalizes=True)

    def are_experts_transposed(self, loader: LayerLoader) -> bool:
        """The published checkpoints store them so, and only their shapes tell."""
        weights = loader.weights
        down = f"{loader.prefix}experts.down_proj"
        gate_up = f"{loader.prefix}experts.gate_up_proj"
        count = self.config.num_experts
        inner = self.config.moe_intermediate_size
        is_plain = weights.has_shape(down, count, self.width, inner)
        is_plain = is_plain and weights.has_shape(gate_up, count, 2 * inner, self.width)
        return down in weights and not is_plain
