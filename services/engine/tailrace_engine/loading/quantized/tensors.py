"""What the decoders share: a matrix's stored tensors, and the steps from them to its codes."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.ops import dtype_name
from tailrace_kernels.quantized_weight import (
    BLOCK_SIZES,
    DEFAULT_GROUP_SIZES,
    GROUP_SIZES,
    NO_INPUT,
    Kind,
    QuantizedWeight,
    straight_order,
)
from tailrace_shared.errors import StartupError

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGER_KINDS: dict[int, Kind] = {2: "int4", 3: "int4", 4: "int4", 5: "int5", 6: "int6", 8: "int8"}


@dataclass(frozen=True)
class StoredMatrix:
    """The tensors of one [outputs, inputs] matrix, by the keys that `full_name` takes."""

    name: str
    outputs: int
    inputs: int
    group_sizes: Sequence[int]  # that the config names
    names: Container[str]  # of all the checkpoint's tensors
    load: Callable[[str], Tensor]

    def has(self, key: str) -> bool:
        return full_name(self.name, key) in self.names

    def read(self, key: str, types: Sequence[torch.dtype], *shape: int | None) -> Tensor:
        """None in the shape is any size, and no shape is any shape."""
        tensor = self.load(full_name(self.name, key))
        if tensor.dtype not in types:
            wanted = " or ".join(map(dtype_name, types))
            raise self.error(key, f"is {dtype_name(tensor.dtype)}, where its format has {wanted}")
        sizes = zip(shape, tensor.shape, strict=False)
        if shape and (tensor.ndim != len(shape) or any(a not in (None, b) for a, b in sizes)):
            raise self.wrong_shape(key, tensor.shape)
        return tensor

    def span(self, key: str, tensor: Tensor, count: int, length: int) -> int:
        """Return how many of `length` rows or columns each of a tensor's `count` entries covers."""
        for size in (length, 1, *self.group_sizes):
            if math.ceil(length / size) == count:
                return size
        raise self.wrong_shape(key, tensor.shape)

    def wrong_shape(self, key: str, shape: Sequence[int]) -> StartupError:
        return self.error(
            key,
            f"has the shape {tuple(shape)}, which does not fit a matrix of {self.outputs} "
            f"by {self.inputs} as config.json describes it: check that the two belong together",
        )

    def error(self, key: str, fault: str) -> StartupError:
        return StartupError(f"{full_name(self.name, key)} {fault}")

    def count_bits(self, key: str, tensor: Tensor, num_words: int, num_codes: int) -> int:
        """Return the size of the codes, of which `num_codes` fill `num_words` 32-bit words."""
        for bits in INTEGER_KINDS:
            if math.ceil(num_codes * bits / 32) == num_words:
                return bits
        raise self.wrong_shape(key, tensor.shape)

    def integers(
        self,
        bits: int,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        group_of_input: Tensor,
    ) -> QuantizedWeight:
        """Codes and zeros are unsigned. With no zeros, zero is the middle of the range."""
        middle = 1 << (bits - 1)
        zeros = torch.tensor(middle) if zeros is None else zeros.int()
        if bits == 8:
            codes = codes ^ middle
            zeros = zeros - middle
        return self.grouped(INTEGER_KINDS[bits], codes, scales, group_of_input, zeros)

    def grouped(
        self,
        kind: Kind,
        codes: Tensor,
        scales: Tensor,
        group_of_input: Tensor,
        zeros: Tensor | None = None,
    ) -> QuantizedWeight:
        """`scales` and `zeros` have a column for each group, whose inputs may lie anywhere."""
        group_sizes = GROUP_SIZES.get(kind, DEFAULT_GROUP_SIZES)
        order, group_of_block, block_size = arrange_blocks(group_of_input, min(group_sizes))
        group_size = next(size for size in group_sizes if size <= block_size)
        order = functional.pad(order, (0, -len(order) % group_size), value=NO_INPUT)
        is_straight = torch.equal(order, straight_order(self.inputs, len(order)))
        if is_straight:
            codes = functional.pad(codes, (0, len(order) - self.inputs))
        else:
            codes = codes[:, order]
        zero = 0 if zeros is None else int(zeros.min())
        has_zeros = zeros is not None and int(zeros.max()) != zero
        return QuantizedWeight(
            kind=kind,
            inputs=self.inputs,
            dtype=torch.float32,
            codes=codes,
            block_size=block_size,
            group_size=group_size,
            scales=scales[:, group_of_block],
            zeros=zeros[:, group_of_block].to(scales.dtype)
            if zeros is not None and has_zeros
            else None,
            zero=0 if has_zeros else zero,
            input_order=None if is_straight else order,
        )


def full_name(matrix: str, key: str) -> str:
    """A key such as `_scale` is added to the name, and one such as `qzeros` replaces `weight`."""
    return matrix.removesuffix("weight") + key if key[:1].isalpha() else matrix + key


def arrange_blocks(group_of_input: Tensor, min_size: int) -> tuple[Tensor, Tensor, int]:
    """Sort the inputs by group, and cut the groups into blocks of a size that the kernels have.

    Return the input of each column, the group of each block, and the blocks' size.
    """
    counts = torch.bincount(group_of_input)
    size = max(min_size, math.gcd(max(BLOCK_SIZES), *counts[:-1].tolist()))
    blocks_per_group = -(-counts // size)
    groups, inputs = group_of_input.sort(stable=True)
    # A group that does not fill its last block is padded, which moves the later ones along.
    padding = blocks_per_group * size - counts
    columns = torch.arange(len(inputs)) + (padding.cumsum(0) - padding)[groups]
    order = torch.full([int(columns[-1]) + 1], NO_INPUT, dtype=torch.int32)
    order[columns] = inputs.int()
    return order, torch.repeat_interleave(blocks_per_group), size


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """Return each row's first `count` codes as uint8. They are packed from the low bits up."""
    data = packed.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        fields = [data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return torch.stack(fields, dim=-1).flatten(1)[:, :count]
    # Eight codes fill `bits` bytes, and each lies within two of them.
    runs = functional.pad(data, (0, -data.shape[1] % bits)).unflatten(1, (-1, bits)).int()
    pairs = runs | functional.pad(runs[..., 1:], (0, 1)) << 8
    fields = [pairs[..., start // 8] >> start % 8 for start in range(0, 8 * bits, bits)]
    codes = torch.stack(fields, dim=-1).flatten(1)[:, :count] & (1 << bits) - 1
    return codes.to(torch.uint8)


def powers_of_two(exponents: Tensor) -> Tensor:
    """Return e8m0 scales in bfloat16, which has the same exponent, and a subnormal for 2^-127."""
    bits = exponents.view(torch.uint8).to(torch.int16) << 7
    return bits.clamp(min=1 << 6).view(torch.bfloat16)
