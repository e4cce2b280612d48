"""Gemma 3: a Gemma 2 with norms on Q and K instead of a cap, and a RoPE for each type of layer."""

from typing import Any

from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.models import family
from tailrace_engine.models.gemma2 import Gemma2ForCausalLM


class Gemma3ForCausalLM(Gemma2ForCausalLM):
    config_keys = (*Gemma2ForCausalLM.config_keys, "rope_local_base_freq", "sliding_window_pattern")
    # Transformers' model has the cap as an option, but does not apply it.
    allowed_values = {"hidden_activation": family.TANH_GELU, "attn_logit_softcapping": (None,)}
    has_rope_per_layer_type = True

    def __init__(self, config: Any, loader: LayerLoader, max_positions: int) -> None:
        super().__init__(config, loader, max_positions)
        loader.leave_out("vision_tower", "multi_modal_projector")

    def attention_options(self, loader: LayerLoader, index: int) -> dict[str, Any]:
        return super().attention_options(loader, index) | {
            "q_norm": self.load_norm(loader, "q_norm", self.shape.head_dim),
            "k_norm": self.load_norm(loader, "k_norm", self.shape.head_dim),
            "image_attention": "ahead",
        }
