"""How layers of different kinds share one pool of blocks.

The pool is a few tensors, and a block is one page in each of them. A page holds `block_size` tokens
of the widest attention layer, or of several narrower ones.

The pages of the layers that have the same window are split into groups, with a page for each
tensor. A request has one block table for each group. The groups use the same tensors, so a block
that one group frees can go to any other. Most models have one kind of layer, and so one group.

The states of all recurrent layers lie side by side, in one row for each running request.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tailrace_engine.kv_cache.spec import AttentionSpec, CacheSpec, StateSpec

Windows = tuple[int | None, ...]  # each group's sliding window, or None for full attention
Page = dict[int, int]  # by layer: where its values begin

ALIGNMENT = 16  # elements; Triton compiles other kernels for an address that is not aligned
MAX_PADDING = 1.25  # the most that empty pages may add to the memory of a window's layers
FLOAT32_BYTES = 4
# Blocks also hold the snapshots of states, so a model with no attention needs some too.
STAND_IN = AttentionSpec(num_kv_heads=1, head_dim=256, sliding_window=2)


class PagePlace(NamedTuple):
    """The block table and the tensor that an attention layer uses, and its offset in a page."""

    group: int
    tensor: int
    offset: int


@dataclass(frozen=True)
class KVCacheLayout:
    """Sizes and offsets count elements."""

    windows: Windows
    num_tensors: int
    page_size: int
    page_places: dict[int, PagePlace]  # by layer
    state_size: int
    state_offsets: dict[int, int]  # by layer

    @classmethod
    def of(
        cls,
        specs: Sequence[CacheSpec],
        max_positions: int,
        block_elements: Callable[[AttentionSpec], int],
    ) -> "KVCacheLayout":
        """`block_elements` gives the size of one layer's block, which the back end decides."""
        attention = {}
        state_offsets = {}
        state_size = 0
        for layer, spec in enumerate(specs):
            if isinstance(spec, StateSpec):
                state_offsets[layer] = state_size
                state_size += aligned(spec.size)
            else:
                attention[layer] = spec
        attention = attention or {len(specs): STAND_IN}

        sizes = {layer: aligned(block_elements(spec)) for layer, spec in attention.items()}
        page_size = max(sizes.values())
        pages = {
            window: fill_pages(layers, sizes, page_size)
            for window, layers in layers_by_window(attention, max_positions).items()
        }
        num_tensors = pages_per_group({window: len(own) for window, own in pages.items()})
        windows, page_places = make_groups(pages, num_tensors)
        return cls(windows, num_tensors, page_size, page_places, state_size, state_offsets)

    def block_bytes(self, itemsize: int) -> int:
        return self.num_tensors * self.page_size * itemsize

    def blocks_per_state(self, itemsize: int) -> int:
        """Return the blocks that one request's recurrent states would fill."""
        return math.ceil(self.state_size * FLOAT32_BYTES / self.block_bytes(itemsize))

    def peak_blocks(self, num_tokens: int, *, block_size: int, chunk_size: int) -> int:
        """The most blocks that a request holds at once, if no step computes over `chunk_size`."""
        return sum(
            peak_group_blocks(window, num_tokens, block_size=block_size, chunk_size=chunk_size)
            for window in self.windows
        )


def layers_by_window(
    specs: dict[int, AttentionSpec], max_positions: int
) -> dict[int | None, list[int]]:
    by_window: defaultdict[int | None, list[int]] = defaultdict(list)
    for layer, spec in specs.items():
        window = spec.sliding_window
        if window is not None and window >= max_positions:
            window = None  # no request can outgrow it
        by_window[window].append(layer)
    return by_window


def fill_pages(layers: list[int], sizes: dict[int, int], page_size: int) -> list[Page]:
    pages: list[Page] = []
    used = page_size
    for layer in layers:
        if used + sizes[layer] > page_size:
            pages.append({})
            used = 0
        pages[-1][layer] = used
        used += sizes[layer]
    return pages


def pages_per_group(num_pages: dict[int | None, int]) -> int:
    """Large groups mean few block tables. The longest window costs most, so it gets no padding."""
    longest = num_pages[max(num_pages, key=lambda window: window or math.inf)]

    def fits(size: int) -> bool:
        return all(count + -count % size <= count * MAX_PADDING for count in num_pages.values())

    return max(size for size in range(1, longest + 1) if longest % size == 0 and fits(size))


def make_groups(
    pages: dict[int | None, list[Page]], num_tensors: int
) -> tuple[Windows, dict[int, PagePlace]]:
    windows: list[int | None] = []
    places = {}
    for window, own_pages in pages.items():
        for index, page in enumerate(own_pages):
            tensor = index % num_tensors
            if tensor == 0:
                windows.append(window)
            for layer, offset in page.items():
                places[layer] = PagePlace(len(windows) - 1, tensor, offset)
    return tuple(windows), places


def peak_group_blocks(
    window: int | None, num_tokens: int, *, block_size: int, chunk_size: int
) -> int:
    num_blocks = count_blocks(num_tokens, block_size)
    if window is None:
        return num_blocks
    # A step needs its own tokens and the window before them, which may start inside a block.
    return min(num_blocks, count_blocks(window - 1 + chunk_size, block_size) + 1)


def count_blocks(num_tokens: int, block_size: int) -> int:
    return (num_tokens + block_size - 1) // block_size


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT
