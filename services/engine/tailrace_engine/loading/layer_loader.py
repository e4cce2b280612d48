"""Makes layers from a checkpoint's tensors: it shards, fuses, quantizes and packs them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tailrace_engine.layers.attention import AttentionShape, PagedAttention
from tailrace_engine.layers.embedding import Embedding, LMHead, VocabParallelEmbedding
from tailrace_engine.layers.linear import Linear, RowParallelLinear
from tailrace_engine.layers.mlp import MLP
from tailrace_engine.layers.norm import NormLayer
from tailrace_engine.layers.rope import layer_ropes
from tailrace_engine.layers.shard import Shard
from tailrace_engine.loading.adapters import AdaptedMatrix, Adapters
from tailrace_engine.loading.files.weight_cache import WeightCache
from tailrace_engine.loading.parts import Part, stacked_parts, whole_part
from tailrace_engine.loading.rounding import Role, Rounding
from tailrace_engine.loading.weights import Slot, WeightSource
from tailrace_kernels.ops import Ops, Stack
from tailrace_kernels.params import Activation, Attention, Conv, Norm, Rope
from tailrace_kernels.quantized_weight import UniformWeight, with_zero_rows

LM_HEAD = "lm_head"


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
    rounding: Rounding = field(default_factory=Rounding)
    cache: WeightCache = field(default_factory=WeightCache)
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
            rounding = self.rounding.for_layer(index, count)
            yield index, replace(self.within(f"{module}.{index}"), rounding=rounding)

    def leave_out(self, *modules: str) -> None:
        """Allow a checkpoint to hold these modules, which the model does not need."""
        for module in modules:
            self.weights.leave_out(self.prefix + module)

    def floats(self, name: str, *shape: int) -> Tensor:
        """Return a small tensor whole, in float32."""
        return self.weights.floats(self.prefix + name, *shape).to(self.ops.device)

    def norm(self, weight: Tensor, eps: float, *, group_size: int | None = None) -> NormLayer:
        """Return an RMSNorm whose weight the family has worked out itself."""
        return NormLayer(self.ops, Norm(weight.to(self.ops.device), eps, group_size=group_size))

    def rms_norm(self, module: str, size: int, eps: float, *, offset: float = 0.0) -> NormLayer:
        """Some families store a norm's weight less an `offset` of one."""
        return self.norm(self.floats(f"{module}.weight", size) + offset, eps)

    def layer_norm(self, module: str, size: int, eps: float) -> NormLayer:
        weight = self.floats(f"{module}.weight", size)
        bias = self.floats(f"{module}.bias", size)
        return NormLayer(self.ops, Norm(weight, eps, bias))

    def fused(
        self,
        *parts: Part,
        inputs: int,
        activation: Activation = "none",
        bias: bool = False,
        role: Role = Role.OTHER,
    ) -> Linear:
        """Stack the parts into one matrix, so that one product computes them all."""
        return self._linear(parts, inputs, range(inputs), self._bias(parts, bias), role, activation)

    def replicated(
        self,
        module: str,
        *,
        inputs: int,
        outputs: int,
        activation: Activation = "none",
        bias: bool = False,
        columns: range | None = None,
    ) -> Linear:
        """Return a product that every rank computes whole, of all inputs or of some `columns`."""
        parts = [whole_part(module, outputs)]
        bias_vector = self._bias(parts, bias)
        columns = columns or range(inputs)
        return self._linear(parts, inputs, columns, bias_vector, Role.OTHER, activation)

    def router(self, module: str, *, inputs: int, outputs: int, bias: bool = False) -> Linear:
        """Return a product that is kept in float32, since rounding would change the experts."""
        parts = [whole_part(module, outputs)]
        matrix = self.floats(f"{module}.weight", outputs, inputs)
        weight = self.ops.pack(matrix, self._bias(parts, bias))
        return self._with_adapters(weight, parts, inputs, range(inputs))

    def column_parallel(
        self, *modules: str, inputs: int, outputs: int, activation: Activation, bias: bool
    ) -> Linear:
        """Fuse modules of one shape, such as a gate and an up projection, and split their outputs.

        Each rank computes its own part of the `outputs` of each module.
        """
        rows = self.shard.part(outputs)
        parts = [Part(module, outputs, [rows]) for module in modules]
        return self.fused(
            *parts, inputs=inputs, activation=activation, bias=bias, role=Role.QKV_OR_UP
        )

    def row_parallel(
        self,
        module: str,
        *,
        inputs: int,
        outputs: int,
        bias: bool,
        columns: range | None = None,
        role: Role = Role.OTHER,
    ) -> RowParallelLinear:
        """Split a module's inputs across ranks: by default, as `column_parallel` splits outputs."""
        parts = [whole_part(module, outputs)]
        bias_vector = self._bias(parts, bias)
        if self.shard.rank > 0:
            bias_vector = None  # the ranks' results are summed, so only one of them adds it
        if columns is None:
            columns = self.shard.part(inputs)
        return RowParallelLinear(
            self._linear(parts, inputs, columns, bias_vector, role), self.shard
        )

    def gated_mlp(
        self,
        width: int,
        inner: int,
        *,
        names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
        activation: Activation = "swiglu",
        bias: bool = False,
    ) -> MLP:
        """With only two `names`, the first module holds the gate and then the up projection."""
        *up_names, down_name = names
        rows = self.shard.part(inner)
        parts = stacked_parts(up_names, [inner, inner], [rows, rows])
        return MLP(
            self.fused(*parts, inputs=width, activation=activation, bias=bias, role=Role.QKV_OR_UP),
            self.row_parallel(down_name, inputs=inner, outputs=width, bias=bias, role=Role.DOWN),
        )

    def head_part(self, module: str, num_heads: int, head_dim: int) -> Part:
        """Describe this rank's heads of a module."""
        return Part(module, num_heads * head_dim, [self.shard.channels(num_heads, head_dim)])

    def qkv_parallel(self, *modules: str, shape: AttentionShape, bias: bool) -> Linear:
        """Fuse this rank's heads of Q, K and V, from three modules or from one that holds all."""
        head_counts = (shape.num_heads, shape.num_kv_heads, shape.num_kv_heads)
        sizes = [num_heads * shape.head_dim for num_heads in head_counts]
        spans = [self.shard.channels(num_heads, shape.head_dim) for num_heads in head_counts]
        parts = stacked_parts(modules, sizes, spans)
        return self.fused(*parts, inputs=shape.hidden_size, bias=bias, role=Role.QKV_OR_UP)

    def attention_output(
        self, module: str, *, shape: AttentionShape, bias: bool
    ) -> RowParallelLinear:
        """Split the inputs of the attention's output projection across ranks, head by head."""
        return self.row_parallel(
            module,
            inputs=shape.num_heads * shape.head_dim,
            outputs=shape.hidden_size,
            bias=bias,
            columns=self.shard.channels(shape.num_heads, shape.head_dim),
        )

    def paged_attention(
        self,
        shape: AttentionShape,
        *,
        scale: float | None = None,
        q_norm: NormLayer | None = None,
        k_norm: NormLayer | None = None,
        v_norm: NormLayer | None = None,
        **options: Any,
    ) -> PagedAttention:
        """`scale` is 1 / sqrt(head_dim) by default. The options are other fields of `Attention`."""
        self.shard.check(shape.num_heads, shape.num_kv_heads)
        params = Attention(
            num_heads=len(self.shard.heads(shape.num_heads)),
            num_kv_heads=len(self.shard.heads(shape.num_kv_heads)),
            head_dim=shape.head_dim,
            scale=shape.head_dim**-0.5 if scale is None else scale,
            q_norm=q_norm.params if q_norm else None,
            k_norm=k_norm.params if k_norm else None,
            v_norm=v_norm.params if v_norm else None,
            **options,
        )
        return PagedAttention(self.ops, params)

    def per_head(self, name: str, num_heads: int) -> Tensor:
        """Return this rank's part of a vector that has a value for each head."""
        heads = self.shard.heads(num_heads)
        return self.floats(name, num_heads)[heads.start : heads.stop].clone()

    def ropes(self, config: Any, max_positions: int) -> Sequence[Rope | None]:
        """Return each layer's RoPE. Layers of one type share a table, since it is large."""
        return layer_ropes(config, max_positions, self.ops.device)

    def conv(self, part: Part, *, taps: int, bias: bool, has_silu: bool) -> Conv:
        """Return a depthwise convolution of the part's channels."""
        whole = self.floats(f"{part.module}.weight", part.outputs, 1, taps)
        weight = part.select(whole)[:, 0].T.contiguous()
        bias_vector = self._bias([part], bias)
        if bias_vector is not None:
            bias_vector = bias_vector.to(self.ops.device)
        return Conv(weight, bias_vector, has_silu)

    def stack(self, indexes: range, pack_one: Callable[[int], Any]) -> Stack:
        """Pack a matrix for each expert or head, one at a time so that little memory is needed."""
        return self.ops.stack([pack_one(index) for index in indexes])

    def pack(
        self,
        name: str,
        read: Callable[[], Sequence[UniformWeight]],
        role: Role,
        bias: Tensor | None = None,
        activation: Activation = "none",
    ) -> Any:
        """Stack and pack the rows that `read` returns, unless the cache has the matrix `name`."""
        key = self.prefix + name
        layout = self.cache.find(key)
        if layout is not None:
            return self.ops.from_layout(layout, bias, activation)
        packed = self.ops.pack(self.rounding.apply(read(), role, self.ops), bias, activation)
        if self.cache.is_writing:
            self.cache.add(key, self.ops.to_layout(packed))
        return packed

    def embedding(
        self, module: str, *, count: int, width: int, role: Role = Role.EXACT
    ) -> Embedding:
        name = f"{self.prefix}{module}.weight"
        table = self.pack(module, lambda: [self.weights.matrix(name, count, width)], role)
        return Embedding(self.ops, table)

    def vocabulary(
        self, module: str, *, vocab_size: int, width: int, tied: bool
    ) -> tuple[VocabParallelEmbedding, LMHead]:
        """Return the token embedding and the output head, which share memory where they can."""
        table_name = f"{self.prefix}{module}.weight"
        head_name = f"{LM_HEAD}.weight"
        if tied:
            table_name, head_name = self._resolve_tie(table_name, head_name)
        table = self._vocabulary_matrix(table_name, vocab_size, width)
        head = table
        if head_name != table_name:
            head = self._vocabulary_matrix(head_name, vocab_size, width)
        return (
            VocabParallelEmbedding(self.ops, table, self.shard, vocab_size),
            LMHead(self.ops, head, self.shard, vocab_size),
        )

    def read_part(
        self, name: str, part: Part, inputs: int, columns: range, slot: Slot | None = None
    ) -> list[UniformWeight]:
        """Return the part's spans of a tensor, unpacked. `name` includes the prefix."""
        rows = part.bounds
        matrix = self.weights.matrix(
            name, part.outputs, inputs, rows, columns, slot=slot, transposed=self.transposed
        )
        return part.pieces(matrix, rows.start)

    def _resolve_tie(self, table_name: str, head_name: str) -> tuple[str, str]:
        """As in Transformers, either tensor serves as both, unless both are saved and differ."""
        if head_name not in self.weights:
            return table_name, table_name
        if table_name not in self.weights:
            return head_name, head_name
        if self.weights.is_copy(head_name, table_name):
            return table_name, table_name
        return table_name, head_name

    def _vocabulary_matrix(self, name: str, vocab_size: int, width: int) -> Any:
        rows = self.shard.part(vocab_size)
        height = vocab_size
        if self.shard.size > 1:
            # Every rank needs the same height, and one row of zeros: see VocabParallelEmbedding.
            height = self.shard.longest_part(vocab_size) + 1
        height += -height % self.ops.vocab_multiple

        def read() -> list[UniformWeight]:
            matrix = self.weights.matrix(name, vocab_size, width, rows)
            return [with_zero_rows(matrix, height - len(rows))]

        return self.pack(name, read, Role.VOCABULARY)

    def _bias(self, parts: Sequence[Part], has_bias: bool) -> Tensor | None:
        if not has_bias:
            return None
        biases = []
        for part in parts:
            whole = self.weights.bias(f"{self.prefix}{part.module}.bias", part.outputs)
            biases.append(part.select(whole))
        return torch.cat(biases)

    def _linear(
        self,
        parts: Sequence[Part],
        inputs: int,
        columns: range,
        bias: Tensor | None,
        role: Role,
        activation: Activation = "none",
    ) -> Linear:
        def read() -> list[UniformWeight]:
            pieces = []
            for part in parts:
                name = f"{self.prefix}{part.module}.weight"
                pieces += self.read_part(name, part, inputs, columns)
            return pieces

        weight = self.pack(repr((parts, columns)), read, role, bias, activation)
        return self._with_adapters(weight, parts, inputs, columns)

    def _with_adapters(
        self, weight: Any, parts: Sequence[Part], inputs: int, columns: range
    ) -> Linear:
        linear = Linear(self.ops, weight)
        self.adapters.attach(AdaptedMatrix(linear, self.prefix, parts, inputs, columns))
        return linear
