"""Makes layers from a checkpoint's tensors: it shards, fuses, quantizes and packs them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from tailrace_engine.layers.attention import AttentionShape, PagedAttention
from tailrace_engine.layers.embedding import Embedding, LMHead, VocabParallelEmbedding
from tailrace_engine.layers.linear import Linear, RowParallelLinear
from tailrace_engine.layers.norm import NormLayer
from tailrace_engine.layers.rope import rope_table
from tailrace_engine.layers.shard import Shard
from tailrace_engine.loading.adapters import Adapters
from tailrace_engine.loading.weights import WeightSource
from tailrace_kernels.ops import Activation, Attention, LoraUpdate, Norm, Ops

LM_HEAD = "lm_head"
# The output head is the matrix most sensitive to rounding, so it keeps 8 bits under int4 too.
LM_HEAD_BITS = 8


class Part(NamedTuple):
    """The rows that one module of the checkpoint gives to a fused matrix on this rank."""

    module: str
    outputs: int  # of the whole module
    spans: Sequence[range]  # several if the module is itself fused, as GPT-2's c_attn is

    def select(self, whole: Tensor) -> Tensor:
        return torch.cat([whole[span.start : span.stop] for span in self.spans])


def fused_part(module: str, sizes: Sequence[int], spans: Sequence[range]) -> Part:
    """Describe a module that stacks matrices of these sizes, of which this rank keeps the spans."""
    shifted = []
    start = 0
    for size, span in zip(sizes, spans, strict=True):
        shifted.append(range(start + span.start, start + span.stop))
        start += size
    return Part(module, sum(sizes), shifted)


def stack_rows(matrices: Sequence[Tensor]) -> Tensor:
    """Do what `torch.cat` does. On the tensors of `tailrace plan`, that would import Dynamo."""
    heights = [len(matrix) for matrix in matrices]
    stacked = matrices[0].new_empty(sum(heights), matrices[0].shape[1])
    for target, matrix in zip(stacked.split(heights), matrices, strict=True):
        target.copy_(matrix)
    return stacked


@dataclass(frozen=True)
class LayerLoader:
    """Each method takes the names of modules in the checkpoint, and returns this rank's layer.

    Names are relative to `prefix`. Sizes are those of the whole model, and a tensor of any other
    shape is refused.
    """

    ops: Ops[Any]
    weights: WeightSource
    shard: Shard = field(default_factory=Shard)
    adapters: Adapters = field(default_factory=Adapters)
    bits: int | None = None  # what matrices are quantized to
    show_progress: bool = False
    prefix: str = ""
    transposed: bool = False  # whether matrices are stored as [inputs, outputs]

    def within(self, module: str) -> "LayerLoader":
        """Return a loader whose names are relative to `module`."""
        return replace(self, prefix=f"{self.prefix}{module}.")

    def layers(self, module: str, count: int) -> Iterator[tuple[int, "LayerLoader"]]:
        """Yield the index of each layer in a list of modules, and a loader within that layer."""
        indexes = tqdm(
            range(count),
            desc="Loading",
            unit="layer",
            mininterval=0.5,
            leave=False,
            disable=not self.show_progress,
        )
        for index in indexes:
            yield index, self.within(f"{module}.{index}")

    def rms_norm(self, module: str, size: int, eps: float) -> NormLayer:
        weight = self._vector(f"{module}.weight", size)
        return NormLayer(self.ops, Norm(weight, eps))

    def layer_norm(self, module: str, size: int, eps: float) -> NormLayer:
        weight = self._vector(f"{module}.weight", size)
        bias = self._vector(f"{module}.bias", size)
        return NormLayer(self.ops, Norm(weight, eps, bias))

    def column_parallel(
        self, *modules: str, inputs: int, outputs: int, activation: Activation, bias: bool
    ) -> Linear:
        """Fuse modules of one shape, such as a gate and an up projection, and split their outputs.

        Each rank computes its own part of the `outputs` of each module.
        """
        rows = self.shard.part(outputs)
        parts = [Part(self.prefix + module, outputs, [rows]) for module in modules]
        return self._linear(parts, inputs, range(inputs), self._bias(parts, bias), activation)

    def row_parallel(
        self, module: str, *, inputs: int, outputs: int, bias: bool
    ) -> RowParallelLinear:
        """Split a module's inputs across ranks, as `column_parallel` splits its outputs."""
        return self._row_parallel(module, inputs, self.shard.part(inputs), outputs, bias)

    def qkv_parallel(self, *modules: str, shape: AttentionShape, bias: bool) -> Linear:
        """Fuse this rank's heads of Q, K and V, from three modules or from one that holds all."""
        head_counts = (shape.num_heads, shape.num_kv_heads, shape.num_kv_heads)
        sizes = [num_heads * shape.head_dim for num_heads in head_counts]
        spans = [self._channels(num_heads, shape.head_dim) for num_heads in head_counts]
        if len(modules) == 1:
            parts = [fused_part(self.prefix + modules[0], sizes, spans)]
        else:
            parts = [
                Part(self.prefix + module, size, [span])
                for module, size, span in zip(modules, sizes, spans, strict=True)
            ]
        inputs = shape.hidden_size
        return self._linear(parts, inputs, range(inputs), self._bias(parts, bias))

    def attention_output(
        self, module: str, *, shape: AttentionShape, bias: bool
    ) -> RowParallelLinear:
        """Split the inputs of the attention's output projection across ranks, head by head."""
        inputs = shape.num_heads * shape.head_dim
        columns = self._channels(shape.num_heads, shape.head_dim)
        return self._row_parallel(module, inputs, columns, shape.hidden_size, bias)

    def paged_attention(
        self,
        shape: AttentionShape,
        *,
        scale: float | None = None,
        sliding_window: int | None = None,
        rope: Tensor | None = None,
        q_norm: NormLayer | None = None,
        k_norm: NormLayer | None = None,
    ) -> PagedAttention:
        """`scale` is 1 / sqrt(head_dim) by default. The two norms are over one head."""
        params = Attention(
            num_heads=len(self.shard.heads(shape.num_heads)),
            num_kv_heads=len(self.shard.heads(shape.num_kv_heads)),
            head_dim=shape.head_dim,
            scale=shape.head_dim**-0.5 if scale is None else scale,
            sliding_window=sliding_window,
            rope=rope,
            q_norm=q_norm.params if q_norm else None,
            k_norm=k_norm.params if k_norm else None,
        )
        return PagedAttention(self.ops, params)

    def rope(self, parameters: dict[str, Any], head_dim: int, max_positions: int) -> Tensor:
        """Return the table for `paged_attention`. Layers should share it, since it is large."""
        return rope_table(parameters, head_dim, max_positions).to(self.ops.device)

    def embedding(self, module: str, *, count: int, width: int) -> Embedding:
        table = self.weights.matrix(f"{self.prefix}{module}.weight", count, width)
        return Embedding(self.ops, self.ops.pack(table))

    def vocabulary(
        self, module: str, *, vocab_size: int, width: int, tied: bool
    ) -> tuple[VocabParallelEmbedding, LMHead]:
        """Return the token embedding and the output head, which share memory where they can."""
        table_name = f"{self.prefix}{module}.weight"
        head_name = f"{LM_HEAD}.weight"
        if tied:
            table_name, head_name = self._resolve_tie(table_name, head_name)
        table = self.ops.pack(self._vocabulary_rows(table_name, vocab_size, width))
        if head_name == table_name and not self.bits:
            head = table
        else:
            rows = self._vocabulary_rows(head_name, vocab_size, width)
            head = self.ops.pack(rows, bits=LM_HEAD_BITS if self.bits else None)
        return (
            VocabParallelEmbedding(self.ops, table, self.shard, vocab_size),
            LMHead(self.ops, head, self.shard, vocab_size),
        )

    def _resolve_tie(self, table_name: str, head_name: str) -> tuple[str, str]:
        """As in Transformers, either tensor serves as both, unless both are saved and differ."""
        if head_name not in self.weights:
            return table_name, table_name
        if table_name not in self.weights:
            return head_name, head_name
        if self.weights.is_copy(head_name, table_name):
            return table_name, table_name
        return table_name, head_name

    def _vocabulary_rows(self, name: str, vocab_size: int, width: int) -> Tensor:
        rows = self.shard.part(vocab_size)
        matrix = self.weights.matrix(name, vocab_size, width, rows)
        if self.shard.size == 1:
            return matrix
        # Every rank needs the same height, and one row of zeros: see VocabParallelEmbedding.
        padding = self.shard.longest_part(vocab_size) + 1 - len(rows)
        return functional.pad(matrix, (0, 0, 0, padding))

    def _channels(self, num_heads: int, head_dim: int) -> range:
        heads = self.shard.heads(num_heads)
        return range(heads.start * head_dim, heads.stop * head_dim)

    def _vector(self, name: str, size: int) -> Tensor:
        return self.weights.vector(self.prefix + name, size).to(self.ops.device)

    def _bias(self, parts: Sequence[Part], has_bias: bool) -> Tensor | None:
        if not has_bias:
            return None
        biases = []
        for part in parts:
            biases.append(part.select(self.weights.bias(f"{part.module}.bias", part.outputs)))
        return torch.cat(biases)

    def _matrix(self, part: Part, rows: range, inputs: int, columns: range) -> Tensor:
        name = f"{part.module}.weight"
        if self.transposed:
            return self.weights.matrix(name, inputs, part.outputs, columns, rows).T
        return self.weights.matrix(name, part.outputs, inputs, rows, columns)

    def _row_parallel(
        self, module: str, inputs: int, columns: range, outputs: int, has_bias: bool
    ) -> RowParallelLinear:
        parts = [Part(self.prefix + module, outputs, [range(outputs)])]
        bias = self._bias(parts, has_bias)
        if self.shard.rank > 0:
            bias = None  # the ranks' results are summed, so only one of them adds it
        return RowParallelLinear(self._linear(parts, inputs, columns, bias), self.shard)

    def _linear(
        self,
        parts: Sequence[Part],
        inputs: int,
        columns: range,
        bias: Tensor | None,
        activation: Activation = "none",
    ) -> Linear:
        matrix = stack_rows(
            [self._matrix(part, rows, inputs, columns) for part in parts for rows in part.spans]
        )
        weight = self.ops.pack(matrix, bias, activation, self.bits)
        updates = self._lora_updates(parts, inputs, columns)
        return Linear(self.ops, self.ops.pack_lora(weight, updates))

    def _lora_updates(self, parts: Sequence[Part], inputs: int, columns: range) -> list[LoraUpdate]:
        """Cut the adapters' updates down to this rank, and place them in the fused matrix."""
        updates = []
        first_output = 0
        for part in parts:
            for whole in self.adapters.take(part.module, part.outputs, inputs):
                a = whole.a[:, columns]
                b = part.select(whole.b)
                updates.append(LoraUpdate(whole.adapter, a, b, first_output))
            first_output += sum(len(span) for span in part.spans)
        return updates
