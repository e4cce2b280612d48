"""Reads the metadata and the list of tensors at the start of a GGUF file.

The `gguf` package makes several NumPy views for each token of the vocabulary, which would add
seconds to every start.
"""

import math
import mmap
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tailrace_shared.errors import StartupError, first_line

MAGIC = b"GGUF"
VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
STRING = 8
ARRAY = 9
# struct's code for each of the other types of value.
SCALARS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}


class TensorType(NamedTuple):
    name: str
    block_size: int  # in weights
    block_bytes: int


TENSOR_TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    20: TensorType("IQ4_NL", 32, 18),
    23: TensorType("IQ4_XS", 256, 136),
    30: TensorType("BF16", 1, 2),
    39: TensorType("MXFP4", 32, 17),
}
UNSUPPORTED_TYPES = {
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
}


class TensorInfo(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]  # with the inputs last, as in torch
    type: TensorType
    offset: int  # from the start of the file

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) // self.type.block_size * self.type.block_bytes


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


class Cursor:
    """Each method raises struct.error or ValueError if the file ends too soon."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self.position = len(MAGIC)

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        numbers = layout.unpack_from(self._data, self.position)
        self.position += layout.size
        return numbers

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def string(self) -> str:
        start = self.position + 8
        self.position = start + int.from_bytes(self._data[self.position : start], "little")
        if self.position > len(self._data):
            raise ValueError("a string runs past its end")
        return self._data[start : self.position].decode(errors="replace")

    def value(self, value_type: int) -> Any:
        if value_type == STRING:
            return self.string()
        if value_type != ARRAY:
            return self.number(SCALARS[value_type])
        item_type = self.number("I")
        count = self.number("Q")
        if item_type in SCALARS:
            return list(self.numbers(SCALARS[item_type], count))
        return [self.value(item_type) for _ in range(count)]


def read_headers(paths: Sequence[Path]) -> Header:
    """Join the files of a split model, whose metadata is in the first."""
    headers = [read_header(path) for path in paths]
    metadata = headers[0].metadata
    tensors = {name: info for header in headers for name, info in header.tensors.items()}
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise StartupError(
            f"{paths[0]} is part of a split model of {metadata['split.tensors.count']} tensors, "
            f"and {len(tensors)} were found: keep all its files together, under their own names"
        )
    return Header(metadata, tensors)


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise StartupError(f"{path} is not a GGUF file: download it again")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                header = parse(path, Cursor(data))
                file_size = len(data)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from error
    except (
        struct.error,
        ArithmeticError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise StartupError(
            f"the header of {path} is damaged or cut short: download it again"
        ) from error
    for info in header.tensors.values():
        if info.offset + info.size > file_size:
            raise StartupError(f"{path} is cut short, in {info.name}: download it again")
    return header


def parse(path: Path, cursor: Cursor) -> Header:
    version = cursor.number("I")
    if version not in VERSIONS:
        raise StartupError(f"{path} is not a little-endian GGUF file of version 2 or 3")
    num_tensors, num_keys = cursor.numbers("Q", 2)
    metadata = {}
    for _ in range(num_keys):
        key = cursor.string()
        metadata[key] = cursor.value(cursor.number("I"))
    infos = [parse_tensor(path, cursor) for _ in range(num_tensors)]
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    start = cursor.position + -cursor.position % alignment
    return Header(
        metadata, {info.name: info._replace(offset=start + info.offset) for info in infos}
    )


def parse_tensor(path: Path, cursor: Cursor) -> TensorInfo:
    name = cursor.string()
    shape = cursor.numbers("Q", cursor.number("I"))[::-1]
    number = cursor.number("I")
    if number not in TENSOR_TYPES:
        raise StartupError(
            f"{name} in {path.name} has the type {UNSUPPORTED_TYPES.get(number, number)}, which is "
            "not supported: use a file such as Q4_K_M, IQ4_XS or Q8_0"
        )
    tensor_type = TENSOR_TYPES[number]
    if shape[-1] % tensor_type.block_size:
        raise StartupError(
            f"{name} in {path.name} has the shape {shape}, which is not whole blocks of "
            f"{tensor_type.name}"
        )
    return TensorInfo(path, name, shape, tensor_type, offset=cursor.number("Q"))
