"""The language model of Qwen2.5-VL: a Qwen2 with mRoPE."""

from collections.abc import Sequence
from typing import Any

from tailrace_engine.layers.rope import with_mrope
from tailrace_engine.loading.config_keys import MROPE_KEYS
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models.qwen2 import Qwen2ForCausalLM
from tailrace_kernels.params import Rope


class Qwen2_5_VLForCausalLM(Qwen2ForCausalLM):
    config_keys = (*Qwen2ForCausalLM.config_keys, *MROPE_KEYS)

    def __init__(self, config: Any, loader: LayerLoader, max_positions: int) -> None:
        super().__init__(config, loader, max_positions)
        loader.leave_out("visual")

    def load_ropes(self, loader: LayerLoader) -> Sequence[Rope | None]:
        sections = self.config.rope_parameters.get("mrope_section", [16, 24, 24])
        return with_mrope(super().load_ropes(loader), sections, is_interleaved=False)
