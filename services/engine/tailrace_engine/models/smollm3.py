"""SmolLM3: a Llama in which some layers have no RoPE."""

from collections.abc import Sequence

from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models.llama import LlamaForCausalLM
from tailrace_kernels.params import Rope


class SmolLM3ForCausalLM(LlamaForCausalLM):
    config_keys = (*LlamaForCausalLM.config_keys, "no_rope_layer_interval", "no_rope_layers")

    def load_ropes(self, loader: LayerLoader) -> Sequence[Rope | None]:
        has_rope = self.config.no_rope_layers  # despite its name
        ropes = super().load_ropes(loader)
        return [rope if has_rope[index] else None for index, rope in enumerate(ropes)]
