"""Says which rows of a checkpoint's matrices go into a fused matrix on this rank."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from tailrace_kernels.quantized_weight import UniformWeight

Rows = TypeVar("Rows", Tensor, UniformWeight)


class Part(NamedTuple):
    """The rows that one module of the checkpoint gives, in the order that the layer wants."""

    module: str
    outputs: int  # of the whole module
    spans: Sequence[range]  # several if the module is itself fused, as GPT-2's c_attn is

    @property
    def height(self) -> int:
        return sum(len(span) for span in self.spans)

    @property
    def bounds(self) -> range:
        """The shortest run of rows that holds every span."""
        return range(min(span.start for span in self.spans), max(span.stop for span in self.spans))

    def pieces(self, rows: Rows, first_row: int = 0) -> list[Rows]:
        """Return a view of each span. `rows` holds the module's rows from `first_row` on."""
        return [
            rows[span.start - first_row : span.stop - first_row : span.step] for span in self.spans
        ]

    def select(self, whole: Tensor) -> Tensor:
        return torch.cat(self.pieces(whole))


def whole_part(module: str, outputs: int) -> Part:
    return Part(module, outputs, [range(outputs)])


def fused_part(module: str, sizes: Sequence[int], spans: Sequence[range]) -> Part:
    """Describe a module that stacks matrices of these sizes, of which this rank keeps the spans."""
    shifted = []
    start = 0
    for size, span in zip(sizes, spans, strict=True):
        shifted.append(range(start + span.start, start + span.stop))
        start += size
    return Part(module, sum(sizes), shifted)


def stacked_parts(
    modules: Sequence[str], sizes: Sequence[int], spans: Sequence[range]
) -> list[Part]:
    """Describe matrices that each have a module, or that one module holds in this order."""
    if len(modules) == 1:
        return [fused_part(modules[0], sizes, spans)]
    return [
        Part(module, size, [span]) for module, size, span in zip(modules, sizes, spans, strict=True)
    ]


def per_head_part(module: str, sizes: Sequence[int], num_heads: int, heads: range) -> Part:
    """Describe a module that stores, head after head, one piece of each of these sizes.

    The part has the first piece of each of `heads`, then the second piece of each, and so on.
    """
    head_size = sum(sizes)
    spans = []
    offset = 0
    for size in sizes:
        starts = [head * head_size + offset for head in heads]
        spans += [range(start, start + size) for start in starts]
        offset += size
    return Part(module, num_heads * head_size, spans)
