"""One form for every quantized matrix, which holds each format's numbers without rounding them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

Kind = Literal["int4", "int5", "int6", "int8", "fp4", "iq4", "fp8"]

CODE_BITS = {"int4": 4, "int5": 5, "int6": 6, "int8": 8, "fp4": 4, "iq4": 4, "fp8": 8}
# These are the sizes that the kernels have. Only multipliers can differ within a block.
GROUP_SIZES = {"int4": (32, 16), "int6": (16,), "fp4": (32, 16)}
DEFAULT_GROUP_SIZES = (32,)
BLOCK_SIZES = (256, 128, 64, 32, 16)
CODE_BOOKS = {
    "fp4": (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6),
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}
BLOCK_FIELDS = ("scales", "zeros", "mins")
GROUP_FIELDS = ("multipliers", "min_multipliers")
ROW_FIELDS = ("codes", *BLOCK_FIELDS, *GROUP_FIELDS)  # these have a row for each output
COLUMN_FIELDS = ("input_order", "input_scales")
NO_INPUT = -1


@dataclass(frozen=True, kw_only=True)
class QuantizedWeight:
    """A matrix of `inputs` inputs. Its columns form groups, and its groups form blocks.

    A weight is `scale * multiplier * (value - zero) - min * min_multiplier`, times its column's
    input scale. Its value is its code, read as `kind` says: int8 is signed, the narrower integers
    are not, fp8 is e4m3, and the other two have code books. A field that is None is left out.
    """

    kind: Kind
    inputs: int
    dtype: torch.dtype  # of the model
    codes: Tensor  # uint8 [outputs, columns], padded to whole groups
    block_size: int
    group_size: int = 32
    # These three are [outputs, blocks], in one float type. The last block may be short.
    scales: Tensor
    zeros: Tensor | None = None
    mins: Tensor | None = None
    zero: float = 0  # for every block, if there are neither zeros nor mins
    # These two are int8 [outputs, groups]. Without mins, the first may be e4m3.
    multipliers: Tensor | None = None
    min_multipliers: Tensor | None = None
    input_order: Tensor | None = None  # int32 [columns]: the input of each column, or NO_INPUT
    input_scales: Tensor | None = None  # float32 [columns]

    def __post_init__(self) -> None:
        """The native kernels trust these sizes."""
        outputs, columns = self.codes.shape
        if self.group_size not in GROUP_SIZES.get(self.kind, DEFAULT_GROUP_SIZES):
            raise ValueError(f"{self.kind} cannot have groups of {self.group_size}")
        if self.block_size not in BLOCK_SIZES or self.block_size % self.group_size:
            raise ValueError(f"{self.kind} cannot have blocks of {self.block_size}")
        if columns % self.group_size or (self.input_order is None and columns < self.inputs):
            raise ValueError(f"{columns} columns are not whole groups for {self.inputs} inputs")
        shapes = {
            BLOCK_FIELDS: (outputs, -(-columns // self.block_size)),
            GROUP_FIELDS: (outputs, columns // self.group_size),
            COLUMN_FIELDS: (columns,),
        }
        for names, shape in shapes.items():
            for name, tensor in self.tensors(names).items():
                if tensor.shape != shape:
                    raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, not {shape}")

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> "QuantizedWeight":
        return self.changed(ROW_FIELDS, lambda tensor: tensor[rows])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.inputs

    @property
    def bits(self) -> int:
        return CODE_BITS[self.kind]

    @property
    def packed_bytes(self) -> int:
        others = self.tensors(BLOCK_FIELDS + GROUP_FIELDS + COLUMN_FIELDS).values()
        return self.codes.numel() * self.bits // 8 + sum(tensor.nbytes for tensor in others)

    @property
    def format(self) -> tuple[object, ...]:
        """Matrices of one format differ only in the values of their tensors."""
        tensors = self.tensors(ROW_FIELDS + COLUMN_FIELDS)
        types = {name: (tensor.dtype, tensor.shape[-1]) for name, tensor in tensors.items()}
        return self.kind, self.inputs, self.block_size, self.group_size, self.zero, types

    def tensors(self, names: Sequence[str]) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def changed(
        self, names: Sequence[str], change: Callable[[Tensor], Tensor]
    ) -> "QuantizedWeight":
        tensors: dict[str, Any] = {name: change(each) for name, each in self.tensors(names).items()}
        return replace(self, **tensors)

    def to(self, device: torch.device) -> "QuantizedWeight":
        return self.changed(ROW_FIELDS + COLUMN_FIELDS, lambda tensor: tensor.to(device))

    def restore(self) -> Tensor:
        """Return the matrix in float32."""
        scales = self.per_group(self.scales, self.multipliers)
        zeros = self.zero if self.zeros is None else self.per_group(self.zeros, None)
        groups = (self._values().unflatten(1, (-1, self.group_size)) - zeros) * scales
        if self.mins is not None:
            groups -= self.per_group(self.mins, self.min_multipliers)
        columns: Tensor = groups.flatten(1)
        if self.input_scales is not None:
            columns *= self.input_scales
        if self.input_order is None:
            return columns[:, : self.inputs]
        is_used = self.input_order != NO_INPUT
        matrix = columns.new_zeros(self.shape)
        matrix[:, self.input_order[is_used]] = columns[:, is_used]
        return matrix

    def select_inputs(self, inputs: Tensor) -> "QuantizedWeight":
        """Return the matrix whose input i is this one's input `inputs[i]`. None may be repeated.

        It keeps every block from the first that it needs to the last.
        """
        new_of_old = torch.full([self.inputs + 1], NO_INPUT, dtype=torch.int32)
        new_of_old[inputs] = torch.arange(len(inputs), dtype=torch.int32)
        order = self.input_order
        if order is None:
            order = straight_order(self.inputs, self.codes.shape[1])
        order = new_of_old[order]  # NO_INPUT finds itself, in the last entry
        used = torch.nonzero(order != NO_INPUT)
        start = int(used[0]) // self.block_size * self.block_size
        stop = (int(used[-1]) // self.group_size + 1) * self.group_size

        tensors: dict[str, Any] = {}
        for names, span in self._spans().items():
            for name, tensor in self.tensors(names).items():
                tensors[name] = tensor[..., start // span : -(-stop // span)]
        order = order[start:stop]
        is_straight = torch.equal(order, straight_order(len(inputs), len(order)))
        tensors["input_order"] = None if is_straight else order
        return replace(self, inputs=len(inputs), **tensors)

    def _spans(self) -> dict[tuple[str, ...], int]:
        """The columns that one entry of each field covers."""
        return {
            ("codes", *COLUMN_FIELDS): 1,
            GROUP_FIELDS: self.group_size,
            BLOCK_FIELDS: self.block_size,
        }

    def _values(self) -> Tensor:
        if self.kind in CODE_BOOKS:
            book = torch.tensor(CODE_BOOKS[self.kind], device=self.codes.device)
            return book.float()[self.codes.int()]
        types = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
        return self.codes.view(types.get(self.kind, torch.uint8)).float()

    def per_group(self, per_block: Tensor, multipliers: Tensor | None) -> Tensor:
        """Return [outputs, groups, 1]."""
        repeated = per_block.float().repeat_interleave(self.block_size // self.group_size, dim=1)
        repeated = repeated[:, : self.codes.shape[1] // self.group_size]
        if multipliers is not None:
            repeated = repeated * multipliers.float()
        return repeated[..., None]


@dataclass(frozen=True)
class MixedWeight:
    """A matrix whose runs of rows have different formats, as fused modules of a checkpoint may."""

    parts: Sequence[Tensor | QuantizedWeight]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.parts)), self.parts[0].shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype


UniformWeight = Tensor | QuantizedWeight
Weight = Tensor | QuantizedWeight | MixedWeight


def restore(weight: Weight) -> Tensor:
    """Return any matrix in float32."""
    if isinstance(weight, MixedWeight):
        return torch.cat([restore(part) for part in weight.parts])
    return weight.restore() if isinstance(weight, QuantizedWeight) else weight.float()


def with_zero_rows(weight: UniformWeight, count: int) -> UniformWeight:
    """Return the matrix with `count` rows of zeros below it."""

    def pad(tensor: Tensor) -> Tensor:
        return join_tensors([tensor, tensor.new_zeros(count, tensor.shape[1])])

    if count == 0:
        return weight
    return pad(weight) if isinstance(weight, Tensor) else weight.changed(ROW_FIELDS, pad)


def straight_order(inputs: int, columns: int) -> Tensor:
    order = torch.arange(columns, dtype=torch.int32)
    order[inputs:] = NO_INPUT
    return order


def pad_columns(matrix: Tensor, multiple: int) -> Tensor:
    missing = -matrix.shape[1] % multiple
    return functional.pad(matrix, (0, missing)) if missing else matrix


def stack_rows(matrices: Sequence[UniformWeight]) -> Weight:
    """Put matrices one below another. Neighbours of one format become one part."""
    runs = [[matrices[0]]]
    for matrix in matrices[1:]:
        if can_join(runs[-1][0], matrix):
            runs[-1].append(matrix)
        else:
            runs.append([matrix])
    parts = [join_rows(run) for run in runs]
    return parts[0] if len(parts) == 1 else MixedWeight(parts)


def can_join(a: UniformWeight, b: UniformWeight) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor)
    shared = a.tensors(COLUMN_FIELDS).items()
    return a.format == b.format and all(
        torch.equal(each, getattr(b, name)) for name, each in shared
    )


def join_rows(matrices: Sequence[Any]) -> UniformWeight:
    first = matrices[0]
    if isinstance(first, Tensor):
        return join_tensors(matrices)
    tensors: dict[str, Any] = {
        name: join_tensors([getattr(each, name) for each in matrices])
        for name in first.tensors(ROW_FIELDS)
    }
    joined: QuantizedWeight = replace(first, **tensors)
    return joined


def join_tensors(matrices: Sequence[Tensor]) -> Tensor:
    """Do what `torch.cat` does. On tensors that have no values, that would import Dynamo."""
    if len(matrices) == 1:
        return matrices[0]
    heights = [len(matrix) for matrix in matrices]
    joined = matrices[0].new_empty(sum(heights), matrices[0].shape[1])
    for target, matrix in zip(joined.split(heights), matrices, strict=True):
        target.copy_(matrix)
    return joined
