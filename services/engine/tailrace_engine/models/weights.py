"""Reads a checkpoint's tensors one at a time, checking each against the config."""

from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from tailrace_kernels.ops import dtype_name
from tailrace_shared.errors import StartupError, first_line

T = TypeVar("T")
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# A checkpoint saved without its output head has names without these.
BASE_PREFIXES = ("model.", "transformer.")


class Weights:
    def __init__(self, paths: list[Path], dtype: torch.dtype | None) -> None:
        self.dtype = dtype
        self._places: dict[str, tuple[Path, str]] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
            except (OSError, SafetensorError) as error:
                raise StartupError(
                    f"cannot read {path} ({first_line(error)}): download it again"
                ) from error
            for name in names:
                short = name.split(".", 1)[1] if name.startswith(BASE_PREFIXES) else name
                self._places[short] = path, name

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def matrix(
        self,
        name: str,
        height: int,
        width: int,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Tensor:
        """Reads only the given rows and columns. All matrices get the type of the first."""
        kept = (slice(None) if r is None else slice(r.start, r.stop) for r in (rows, columns))
        tensor = self._read(name, (height, width), tuple(kept))
        self.dtype = self.dtype or tensor.dtype
        return tensor.to(self.dtype)

    def vector(self, name: str, size: int) -> Tensor:
        return self._read(name, (size,), (slice(None),)).to(torch.float32, copy=True)

    def _read(self, name: str, shape: tuple[int, ...], kept: tuple[slice, ...]) -> Tensor:
        if name not in self._places:
            raise StartupError(f"the checkpoint has no tensor {name}: check that it is complete")
        path, stored_name = self._places[name]
        # Opened each time, so that the file's pages leave this process along with the tensor.
        with safe_open(path, "pt") as file:
            stored = file.get_slice(stored_name)
            if (found := tuple(stored.get_shape())) != shape:
                raise StartupError(
                    f"{name} has the shape {found}, but config.json implies {shape}: "
                    "check that the two belong together"
                )
            tensor: Tensor = stored[kept]
        if tensor.dtype not in FLOATS:
            raise StartupError(
                f"{name} is {dtype_name(tensor.dtype)}: use float32, float16 or bfloat16 weights"
            )
        return tensor


def progress(layers: Iterable[T]) -> Iterable[T]:
    return tqdm(layers, desc="Loading", unit="layer", mininterval=0.5, leave=False)
