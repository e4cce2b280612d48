"""How each family's vision tower is stored and called."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from torch import Tensor

from tailrace_engine.image_spec import ImageSpec

Inputs = dict[str, Tensor]

GEMMA4_MAX_TOKENS = 1120  # the largest `max_soft_tokens` that its processor takes
UNUSED_HEAD = "siglip_pooling_head"  # what start-up calls it, if a checkpoint has one


class TowerFamily(ABC):
    # The modules of Transformers' base model that make the features, also by their stored names.
    modules: ClassVar[tuple[str, ...]]
    tensor_renames: ClassVar[Mapping[str, str]] = {}

    def __init__(self, config: Any) -> None:
        """`config` is the whole model's."""
        self.config = config
        self.width: int = config.text_config.hidden_size

    @property
    def spec(self) -> ImageSpec:
        return ImageSpec(num_features=self.width)

    def preprocess(self, processor: Any, image: Image) -> Inputs:
        """The image already has its final size."""
        return dict(processor([image], do_resize=False, return_tensors="pt"))

    @abstractmethod
    def encode(self, model: Any, inputs: Inputs) -> Tensor:
        """Return the features of each of the image's tokens."""


class QwenTower(TowerFamily):
    modules = ("visual",)

    @property
    def spec(self) -> ImageSpec:
        is_deep = self.config.model_type in ("qwen3_vl", "qwen3_vl_moe")
        num_deep = len(self.config.vision_config.deepstack_visual_indexes) if is_deep else 0
        return ImageSpec(num_features=(1 + num_deep) * self.width, has_mrope=True)

    def encode(self, model: Any, inputs: Inputs) -> Tensor:
        output = model.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
        deepstack = output.get("deepstack_features") or []
        return torch.cat([output.pooler_output, *deepstack], dim=1)


class Gemma3Tower(TowerFamily):
    modules = ("vision_tower", "multi_modal_projector")
    tensor_renames: ClassVar[Mapping[str, str]] = {
        "vision_tower.vision_model.": "vision_tower.",
        "vision_tower.head.": f"{UNUSED_HEAD}.",
    }

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        config.vision_config.vision_use_head = False  # Gemma would drop the head's result

    @property
    def spec(self) -> ImageSpec:
        return ImageSpec(num_features=self.width, max_joint_span=self.config.mm_tokens_per_image)

    def encode(self, model: Any, inputs: Inputs) -> Tensor:
        pixel_values = channels_last(inputs["pixel_values"])
        features: Tensor = model.get_image_features(pixel_values).pooler_output[0]
        return features


class Gemma4Tower(TowerFamily):
    modules: ClassVar[tuple[str, ...]] = ("vision_tower", "embed_vision")

    @property
    def spec(self) -> ImageSpec:
        text_config = self.config.text_config
        is_joint = text_config.use_bidirectional_attention == "vision"
        return ImageSpec(
            num_features=self.width,
            pad_token_id=text_config.pad_token_id or 0,
            max_joint_span=GEMMA4_MAX_TOKENS if is_joint else 0,
            sees_behind_window=is_joint and self.config.model_type == "gemma4_unified",
        )

    def preprocess(self, processor: Any, image: Image) -> Inputs:
        """The processor pads the patches, and the padding is taken off again."""
        padded = processor(
            [image],
            do_resize=False,
            max_soft_tokens=GEMMA4_MAX_TOKENS,
            return_tensors="pt",
            **self.patch_options(processor),
        )
        is_real = padded["image_position_ids"][0, :, 0] >= 0
        return {name: padded[name][:, is_real] for name in ("pixel_values", "image_position_ids")}

    def patch_options(self, processor: Any) -> dict[str, int]:
        return {}

    def encode(self, model: Any, inputs: Inputs) -> Tensor:
        features: Tensor = model.get_image_features(**inputs).pooler_output[0]
        return features


class Gemma4UnifiedTower(Gemma4Tower):
    """It has no layers. Each token is a projection of one large patch."""

    modules = ("embed_vision", "vision_embedder")
    tensor_renames: ClassVar[Mapping[str, str]] = {
        "vision_embedder.": "embed_vision.",
        "embed_vision.embedding_projection": (
            "embed_vision.multimodal_embedder.embedding_projection"
        ),
    }

    def patch_options(self, processor: Any) -> dict[str, int]:
        """With these, Gemma 4's processor does what this family's own does with torchvision."""
        patch_size = processor.patch_size * processor.pooling_kernel_size
        return {"patch_size": patch_size, "pooling_kernel_size": 1}


class Idefics3Tower(TowerFamily):
    modules = ("vision_model", "connector")

    def preprocess(self, processor: Any, image: Image) -> Inputs:
        """An image that is not to be split has the size of one tile."""
        inputs = processor([image], do_resize=False, do_image_splitting=True, return_tensors="pt")
        return {"pixel_values": inputs["pixel_values"]}

    def encode(self, model: Any, inputs: Inputs) -> Tensor:
        tiles = inputs["pixel_values"][0].split(1)
        hidden = (model.vision_model(channels_last(tile)).last_hidden_state for tile in tiles)
        return torch.cat([model.connector(each)[0] for each in hidden])


def channels_last(pixel_values: Tensor) -> Tensor:
    """SigLIP's hidden states keep this layout, and are otherwise transposed in every layer."""
    return pixel_values.contiguous(memory_format=torch.channels_last)


# By the `model_type` of config.json.
TOWERS: dict[str, type[TowerFamily]] = {
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
    "gemma4_unified": Gemma4UnifiedTower,
    "idefics3": Idefics3Tower,
    "qwen2_5_vl": QwenTower,
    "qwen3_5": QwenTower,
    "qwen3_5_moe": QwenTower,
    "qwen3_vl": QwenTower,
    "qwen3_vl_moe": QwenTower,
    "smolvlm": Idefics3Tower,
}
