"""How layers with different windows share one pool of blocks.

Layers that have the same window are split into groups, and all groups have equally many layers.
A request has one block table for each group. The groups use the same tensors, so a block that one
group frees can go to any other. Most models have one kind of layer, and so one group.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tailrace_engine.kv_cache.spec import CacheSpec

Windows = tuple[int | None, ...]  # each group's sliding window, or None for full attention


class TensorSpec(NamedTuple):
    num_kv_heads: int
    head_dim: int


class LayerPlace(NamedTuple):
    """The indexes of the block table and of the tensor that a layer uses."""

    group: int
    tensor: int


@dataclass(frozen=True)
class KVCacheLayout:
    windows: Windows
    tensors: tuple[TensorSpec, ...]  # a block of the pool is one block in each of these
    layers: tuple[LayerPlace, ...]

    @classmethod
    def of(cls, specs: Sequence[CacheSpec], max_positions: int) -> "KVCacheLayout":
        groups = group_layers(specs, max_positions)
        # Within a group, the nth layer of a shape uses the nth tensor of that shape.
        tensor_indexes: dict[tuple[TensorSpec, int], int] = {}
        places: dict[int, LayerPlace] = {}
        for group, (_, layers) in enumerate(groups):
            num_seen = Counter[TensorSpec]()
            for layer in layers:
                shape = TensorSpec(specs[layer].num_kv_heads, specs[layer].head_dim)
                tensor = tensor_indexes.setdefault((shape, num_seen[shape]), len(tensor_indexes))
                num_seen[shape] += 1
                places[layer] = LayerPlace(group, tensor)
        return cls(
            windows=tuple(window for window, _ in groups),
            tensors=tuple(shape for shape, _ in tensor_indexes),
            layers=tuple(places[layer] for layer in range(len(specs))),
        )

    def peak_blocks(self, num_tokens: int, *, block_size: int, chunk_size: int) -> int:
        """The most blocks that a request holds at once, if no step computes over `chunk_size`."""
        return sum(
            peak_group_blocks(window, num_tokens, block_size=block_size, chunk_size=chunk_size)
            for window in self.windows
        )


def group_layers(
    specs: Sequence[CacheSpec], max_positions: int
) -> list[tuple[int | None, list[int]]]:
    """Return each group's window and layers."""
    by_window: defaultdict[int | None, list[int]] = defaultdict(list)
    for layer, spec in enumerate(specs):
        window = spec.sliding_window
        if window is not None and window >= max_positions:
            window = None  # no request can outgrow it
        by_window[window].append(layer)
    # This is the largest size that leaves no group partly empty.
    group_size = math.gcd(*map(len, by_window.values()))
    groups = []
    for window, layers in by_window.items():
        for first in range(0, len(layers), group_size):
            groups.append((window, layers[first : first + group_size]))
    return groups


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
