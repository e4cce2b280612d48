"""Reads a checkpoint's tensors one at a time, checking each against the config."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tailrace_kernels.ops import dtype_name
from tailrace_shared.errors import StartupError, first_line

log = logging.getLogger(__name__)

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# These are dropped from tensor names, since a checkpoint saved without its output head lacks them.
BASE_PREFIXES = ("model.", "transformer.")
# Older releases of Transformers saved these buffers, whose values follow from the config.
BUFFERS = re.compile(r"(.*\.)?(rotary_emb\.(inv_freq|cos_cached|sin_cached)|attn\.(masked_)?bias)")
# Modules for training, drafting or other tasks. They do not change the next token's logits.
UNUSED_MODULES = re.compile(
    r"(v_head|multiple_choice_head|medusa_head|mtp|h\.\d+\.(crossattention|ln_cross_attn))\..*"
)


class WeightSource(Protocol):
    """A model's tensors, by their names without a base prefix such as `model.`."""

    def __contains__(self, name: str) -> bool: ...

    def matrix(
        self,
        name: str,
        height: int,
        width: int,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Tensor:
        """Return the given rows and columns of a [height, width] matrix, or all of them."""

    def vector(self, name: str, size: int) -> Tensor:
        """Return a vector in float32."""

    def bias(self, name: str, size: int) -> Tensor:
        """Return a vector in float32, which is zero if it is absent."""

    def is_copy(self, name: str, original: str) -> bool:
        """Whether two tensors hold the same values."""


class StoredTensor(NamedTuple):
    path: Path
    name: str  # with its base prefix

    def load(self) -> Tensor:
        with safe_open(self.path, "pt") as file:
            tensor: Tensor = file.get_tensor(self.name)
        return tensor

    def equals(self, other: "StoredTensor") -> bool:
        tensor = self.load()
        return torch.equal(tensor, other.load().to(tensor.dtype))


class Weights(WeightSource):
    """The tensors of safetensors files.

    Every matrix is converted to `dtype`. If that is None, it is the type of the first one read.
    """

    def __init__(self, paths: list[Path], dtype: torch.dtype | None) -> None:
        self.dtype = dtype
        self._stored: dict[str, StoredTensor] = {}
        self._read_names: set[str] = set()
        self._absent_biases: set[str] = set()
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
            except (OSError, SafetensorError) as error:
                raise StartupError(
                    f"cannot read {path} ({first_line(error)}): download it again"
                ) from error
            for name in names:
                self._add(StoredTensor(path, name))

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def matrix(
        self,
        name: str,
        height: int,
        width: int,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Tensor:
        tensor = self._read(name, (height, width), (as_slice(rows), as_slice(columns)))
        self.dtype = self.dtype or tensor.dtype
        return tensor.to(self.dtype)

    def vector(self, name: str, size: int) -> Tensor:
        return self._read(name, (size,), (slice(None),)).to(torch.float32, copy=True)

    def bias(self, name: str, size: int) -> Tensor:
        if name in self._stored:
            return self.vector(name, size)
        # Transformers allows this too. A Qwen that was converted to Llama has none for o_proj.
        self._absent_biases.add(name)
        return torch.zeros(size)

    def is_copy(self, name: str, original: str) -> bool:
        self._read_names.add(name)
        return self._stored[name].equals(self._stored[original])

    def check_all_read(self) -> None:
        """Refuse a checkpoint with a tensor that the model did not read, if it could matter."""
        unexpected = []
        for name in self._unread_names():
            stored = self._stored[name]
            if UNUSED_MODULES.fullmatch(name):
                continue
            # Some converters write a bias of zeros for every matrix.
            if name.endswith(".bias") and not stored.load().any():
                continue
            unexpected.append(stored.name)
        if unexpected:
            raise unexpected_tensors(unexpected)

    def warn(self) -> None:
        unused = [name for name in self._unread_names() if UNUSED_MODULES.fullmatch(name)]
        if unused:
            log.warning(
                "The checkpoint has %s, which generation does not use.", list_tensors(unused)
            )
        if self._absent_biases:
            log.warning(
                "The checkpoint lacks %s. An absent bias is zero, as in Transformers.",
                list_tensors(sorted(self._absent_biases)),
            )

    def _add(self, stored: StoredTensor) -> None:
        name = stored.name
        if name.startswith(BASE_PREFIXES):
            name = name.split(".", 1)[1]
        first = self._stored.setdefault(name, stored)
        if first != stored and not first.equals(stored):
            raise StartupError(
                f"{first.name} in {first.path.name} and {stored.name} in {stored.path.name} are "
                "two values for one tensor: save the checkpoint again"
            )

    def _unread_names(self) -> list[str]:
        names = self._stored.keys() - self._read_names
        return sorted(name for name in names if not BUFFERS.fullmatch(name))

    def _read(self, name: str, shape: tuple[int, ...], slices: tuple[slice, ...]) -> Tensor:
        if name not in self._stored:
            raise StartupError(f"the checkpoint has no tensor {name}: check that it is complete")
        self._read_names.add(name)
        stored = self._stored[name]
        # The file is opened for each tensor, so that its pages are unmapped with the tensor.
        with safe_open(stored.path, "pt") as file:
            view = file.get_slice(stored.name)
            stored_shape = tuple(view.get_shape())
            if stored_shape != shape:
                raise StartupError(
                    f"{name} has the shape {stored_shape}, but config.json implies {shape}: "
                    "check that the two belong together"
                )
            tensor: Tensor = view[slices]
        if tensor.dtype not in FLOAT_DTYPES:
            raise StartupError(
                f"{name} is {dtype_name(tensor.dtype)}: use float32, float16 or bfloat16 weights"
            )
        return tensor


class EmptyWeights(WeightSource):
    """Uninitialized tensors of the right shapes, for a model that has no checkpoint."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = device

    def __contains__(self, name: str) -> bool:
        return True

    def matrix(
        self,
        name: str,
        height: int,
        width: int,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Tensor:
        whole = torch.empty(height, width, dtype=self._dtype, device=self._device)
        return whole[as_slice(rows), as_slice(columns)]

    def vector(self, name: str, size: int) -> Tensor:
        return torch.ones(size)

    def bias(self, name: str, size: int) -> Tensor:
        return torch.zeros(size)

    def is_copy(self, name: str, original: str) -> bool:
        return True  # so that a tied head shares the embedding's memory


def as_slice(indexes: range | None) -> slice:
    return slice(None) if indexes is None else slice(indexes.start, indexes.stop)


def list_tensors(names: Sequence[str]) -> str:
    """Name the first three tensors for a message, and count the rest."""
    listed = ", ".join(names[:3])
    return listed if len(names) <= 3 else f"{listed} and {len(names) - 3} more tensors"


def unexpected_tensors(names: Sequence[str]) -> StartupError:
    return StartupError(
        f"the checkpoint has {list_tensors(names)}, which the model of config.json does not read: "
        "check that the two belong together"
    )
