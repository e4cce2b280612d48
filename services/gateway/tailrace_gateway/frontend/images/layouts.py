"""For each family: the size that an image gets, and the tokens that stand for it in a prompt."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from tailrace_shared.images.pixels import Size

Pixels = Annotated[int, Field(ge=1, lt=2**31)]
Spell = Callable[[int], str]  # gives a token's text

LOW_DETAIL_PIXELS = 512 * 512


class ProcessorOptions(BaseModel):
    """The keys of `mm_processor_kwargs`. One that is None is the checkpoint's."""

    model_config = ConfigDict(extra="forbid")


class Edges(ProcessorOptions):
    shortest_edge: Pixels | None = None
    longest_edge: Pixels | None = None


class Expansion(NamedTuple):
    text: str
    num_tokens: int  # of the image itself, without those around them
    columns: int = 0


class ImageLayout(ABC):
    """Its functions from Transformers are imported on first use, since that takes a while."""

    options_class: ClassVar[type[ProcessorOptions]]

    def __init__(self, config: Any, processor: Any, spell: Spell) -> None:
        self.config = config
        self.processor = processor
        self.spell = spell
        self.token_id: int = config.image_token_id
        self.token = spell(self.token_id)
        self.placeholder = self.token  # what a chat template writes for an image
        self.inline = self.token  # the placeholder with all that a template puts around it

    @abstractmethod
    def resizes(self, size: Size, options: Any, *, is_low_detail: bool) -> list[Size]:
        """Return the sizes that the processor would give the image in turn, or raise ValueError."""

    @abstractmethod
    def expand(self, size: Size) -> Expansion:
        """Return what takes the placeholder's place, for an image of its final size."""


class QwenOptions(ProcessorOptions):
    min_pixels: Pixels | None = None
    max_pixels: Pixels | None = None
    size: Edges = Edges()  # Despite their names, these count pixels too.


class QwenLayout(ImageLayout):
    options_class = QwenOptions

    def __init__(self, config: Any, processor: Any, spell: Spell) -> None:
        super().__init__(config, processor, spell)
        opening = spell(config.vision_start_token_id)
        self.inline = opening + self.token + spell(config.vision_end_token_id)
        self._side: int = processor.patch_size * processor.merge_size

    def resizes(self, size: Size, options: QwenOptions, *, is_low_detail: bool) -> list[Size]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        defaults = self.processor.size
        least = options.min_pixels or options.size.shortest_edge or defaults.shortest_edge
        most = options.max_pixels or options.size.longest_edge or defaults.longest_edge
        if is_low_detail:
            most = min(most, LOW_DETAIL_PIXELS)
        height, width = smart_resize(size[1], size[0], self._side, least, most)
        return [(width, height)]

    def expand(self, size: Size) -> Expansion:
        columns, rows = (each // self._side for each in size)
        return Expansion(self.token * rows * columns, rows * columns, columns)


class Gemma3Options(ProcessorOptions):
    do_pan_and_scan: Literal[False] | None = None


class Gemma3Layout(ImageLayout):
    options_class = Gemma3Options

    def __init__(self, config: Any, processor: Any, spell: Spell) -> None:
        super().__init__(config, processor, spell)
        self.placeholder = spell(config.boi_token_id)
        self.inline = self.placeholder
        self._closing = spell(config.eoi_token_id)

    def resizes(self, size: Size, options: Gemma3Options, *, is_low_detail: bool) -> list[Size]:
        return [(self.processor.size.width, self.processor.size.height)]

    def expand(self, size: Size) -> Expansion:
        count = self.config.mm_tokens_per_image
        return Expansion(f"\n\n{self.placeholder}{self.token * count}{self._closing}\n\n", count)


class Gemma4Options(ProcessorOptions):
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] | None = None


class Gemma4Layout(ImageLayout):
    options_class = Gemma4Options
    low_detail_tokens = 70

    def __init__(self, config: Any, processor: Any, spell: Spell) -> None:
        super().__init__(config, processor, spell)
        self._opening = spell(config.boi_token_id)
        self._closing = spell(config.eoi_token_id)

    def resizes(self, size: Size, options: Gemma4Options, *, is_low_detail: bool) -> list[Size]:
        from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma4

        max_tokens = options.max_soft_tokens or self.processor.max_soft_tokens
        if is_low_detail:
            max_tokens = self.low_detail_tokens
        pooling = self.processor.pooling_kernel_size
        height, width = gemma4.get_aspect_ratio_preserving_size(
            size[1], size[0], self.processor.patch_size, max_tokens * pooling**2, pooling
        )
        return [(width, height)]

    def expand(self, size: Size) -> Expansion:
        side = self.processor.patch_size * self.processor.pooling_kernel_size
        count = size[0] * size[1] // side**2
        return Expansion(self._opening + self.token * count + self._closing, count)


class LongestEdge(ProcessorOptions):
    longest_edge: Pixels


class Idefics3Options(ProcessorOptions):
    do_image_splitting: bool | None = None
    size: LongestEdge | None = None


class Idefics3Layout(ImageLayout):
    """An image is cut into square tiles, and a small copy of all of it follows them."""

    options_class = Idefics3Options
    border = "<fake_token_around_image>"

    def __init__(self, config: Any, processor: Any, spell: Spell) -> None:
        super().__init__(config, processor, spell)
        self._side: int = processor.max_image_size["longest_edge"]
        self._tile_tokens = (self._side // config.vision_config.patch_size) ** 2
        self._tile_tokens //= config.scale_factor**2

    def resizes(self, size: Size, options: Idefics3Options, *, is_low_detail: bool) -> list[Size]:
        from transformers.models.idefics3 import image_processing_pil_idefics3 as idefics3

        longest = options.size.longest_edge if options.size else self.processor.size.longest_edge
        splits = options.do_image_splitting
        if splits is None:
            splits = self.processor.do_image_splitting
        no_pixels = np.empty((0, size[1], size[0]))
        height, width = idefics3.get_resize_output_image_size(no_pixels, longest)
        if is_low_detail or not splits:
            return [(width, height), (self._side, self._side)]
        return [(width, height), self._in_whole_tiles(width, height)]

    def _in_whole_tiles(self, width: int, height: int) -> Size:
        """The longer side is rounded up first, and the other one follows it."""

        def round_up(length: int) -> int:
            return max(1, math.ceil(length / self._side)) * self._side

        aspect_ratio = width / height
        if width >= height:
            return round_up(width), round_up(int(round_up(width) / aspect_ratio))
        return round_up(int(round_up(height) * aspect_ratio)), round_up(height)

    def expand(self, size: Size) -> Expansion:
        columns, rows = (each // self._side for each in size)
        tile = self.token * self._tile_tokens
        whole = f"{self.border}<global-img>{tile}{self.border}"
        if rows * columns == 1:
            return Expansion(whole, self._tile_tokens)
        text = ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                text += f"{self.border}<row_{row}_col_{column}>{tile}"
            text += "\n"
        return Expansion(f"{text}\n{whole}", (rows * columns + 1) * self._tile_tokens)


# By the `model_type` of config.json.
LAYOUTS: dict[str, type[ImageLayout]] = {
    "gemma3": Gemma3Layout,
    "gemma4": Gemma4Layout,
    "gemma4_unified": Gemma4Layout,
    "idefics3": Idefics3Layout,
    "qwen2_5_vl": QwenLayout,
    "qwen3_5": QwenLayout,
    "qwen3_5_moe": QwenLayout,
    "qwen3_vl": QwenLayout,
    "qwen3_vl_moe": QwenLayout,
    "smolvlm": Idefics3Layout,
}
