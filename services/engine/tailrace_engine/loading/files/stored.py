"""A tensor in a checkpoint's file, which is read only when it is needed."""

from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tailrace_kernels.quantized_weight import UniformWeight
from tailrace_shared.errors import StartupError, first_line

FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class StoredTensor(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def name(self) -> str:
        """As Transformers would save it, with any base prefix."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype | None:
        """None unless it is a float type that a model can have."""

    def load(self, position: int | None = None) -> UniformWeight:
        """Return the tensor, or one position of its first dim."""


class Safetensor(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None

    def load(self, position: int | None = None) -> Tensor:
        # The file is opened for each tensor, so that its pages are unmapped with the tensor.
        with safe_open(self.path, "pt") as file:
            tensor: Tensor = (
                file.get_tensor(self.name)
                if position is None
                else file.get_slice(self.name)[position]
            )
        return tensor


def read_safetensors(path: Path) -> list[StoredTensor]:
    tensors: list[StoredTensor] = []
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            for name in names:
                view = file.get_slice(name)
                dtype = FLOAT_DTYPES.get(view.get_dtype())
                tensors.append(Safetensor(path, name, tuple(view.get_shape()), dtype))
    except (OSError, SafetensorError) as error:
        raise StartupError(
            f"cannot read {path} ({first_line(error)}): download it again"
        ) from error
    return tensors
