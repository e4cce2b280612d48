"""Reads a checkpoint's tensors one at a time, checking each against the config."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tailrace_kernels.ops import dtype_name
from tailrace_shared.errors import StartupError, first_line

log = logging.getLogger(__name__)

FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# These are dropped from tensor names, since a checkpoint saved without its output head lacks them.
BASE_PREFIX = re.compile(r"(model\.)?language_model\.(model\.)?|(model|transformer|backbone)\.|")
# Older releases of Transformers saved these buffers, whose values follow from the config.
BUFFERS = re.compile(r"(.*\.)?(rotary_emb\.(inv_freq|cos_cached|sin_cached)|attn\.(masked_)?bias)")
# Modules for training, drafting or other tasks. They do not change the next token's logits.
UNUSED_MODULES = re.compile(
    r"(v_head|multiple_choice_head|medusa_head|mtp|h\.\d+\.(crossattention|ln_cross_attn))\..*"
)


class Slot(NamedTuple):
    """A matrix's place in a tensor that stacks several, as a layer's experts may be stored."""

    position: int
    num_matrices: int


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
        *,
        slot: Slot | None = None,
    ) -> Tensor:
        """Return the given rows and columns of a [height, width] matrix, or all of them."""

    def floats(self, name: str, *shape: int) -> Tensor:
        """Return a small tensor whole, in float32."""

    def bias(self, name: str, size: int) -> Tensor:
        """Return a vector in float32, which is zero if it is absent."""

    def is_copy(self, name: str, original: str) -> bool:
        """Whether two tensors hold the same values."""

    def leave_out(self, module: str) -> None:
        """Allow a module's tensors to stay unread. Start-up says so if the checkpoint has any."""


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
    `renames` maps parts of the stored names to those that the model asks for.
    """

    def __init__(
        self, paths: list[Path], dtype: torch.dtype | None, renames: Mapping[str, str] | None = None
    ) -> None:
        self.dtype = dtype
        self._renames = renames or {}
        self._matrix_dtypes: Counter[str] = Counter()
        self._left_out: tuple[str, ...] = ()
        self._stored: dict[str, StoredTensor] = {}
        self._read_names: set[str] = set()
        self._absent_biases: set[str] = set()
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
                    for view in map(file.get_slice, names):
                        if len(view.get_shape()) > 1:
                            self._matrix_dtypes[view.get_dtype()] += 1
            except (OSError, SafetensorError) as error:
                raise StartupError(
                    f"cannot read {path} ({first_line(error)}): download it again"
                ) from error
            for name in names:
                self._add(StoredTensor(path, name))

    @property
    def commonest_dtype(self) -> torch.dtype:
        """The float type that most of the matrices are stored in."""
        return FLOAT_DTYPES[max(FLOAT_DTYPES, key=self._matrix_dtypes.__getitem__)]

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def matrix(
        self,
        name: str,
        height: int,
        width: int,
        rows: range | None = None,
        columns: range | None = None,
        *,
        slot: Slot | None = None,
    ) -> Tensor:
        slices = as_slice(rows), as_slice(columns)
        if slot is None:
            tensor = self._read(name, (height, width), slices)
        else:
            tensor = self._read(name, (slot.num_matrices, height, width), (slot.position, *slices))
        self.dtype = self.dtype or tensor.dtype
        return tensor.to(self.dtype)

    def floats(self, name: str, *shape: int) -> Tensor:
        return self._read(name, shape, (slice(None),)).to(torch.float32, copy=True)

    def bias(self, name: str, size: int) -> Tensor:
        if name in self._stored:
            return self.floats(name, size)
        # Transformers allows this too. A Qwen that was converted to Llama has none for o_proj.
        self._absent_biases.add(name)
        return torch.zeros(size)

    def is_copy(self, name: str, original: str) -> bool:
        self._read_names.add(name)
        return self._stored[name].equals(self._stored[original])

    def leave_out(self, module: str) -> None:
        self._left_out += (f"{module}.",)

    def check_all_read(self) -> None:
        """Refuse a checkpoint with a tensor that the model did not read, if it could matter."""
        unexpected = []
        for name in self._unread_names():
            stored = self._stored[name]
            if self._is_unused(name):
                continue
            # Some converters write a bias of zeros for every matrix.
            if name.endswith(".bias") and not stored.load().any():
                continue
            unexpected.append(stored.name)
        if unexpected:
            raise unexpected_tensors(unexpected)

    def warn(self) -> None:
        unused = [name for name in self._unread_names() if self._is_unused(name)]
        if unused:
            log.warning(
                "The checkpoint has %s, which text generation does not use. "
                "Tailrace leaves out %s.",
                list_tensors(unused),
                ", ".join(sorted({top_module(name) for name in unused})),
            )
        if self._absent_biases:
            log.warning(
                "The checkpoint lacks %s. An absent bias is zero, as in Transformers.",
                list_tensors(sorted(self._absent_biases)),
            )

    def _add(self, stored: StoredTensor) -> None:
        name = BASE_PREFIX.sub("", stored.name, count=1)
        for old, new in self._renames.items():
            name = name.replace(old, new)
        first = self._stored.setdefault(name, stored)
        if first != stored and not first.equals(stored):
            raise StartupError(
                f"{first.name} in {first.path.name} and {stored.name} in {stored.path.name} are "
                "two values for one tensor: save the checkpoint again"
            )

    def _is_unused(self, name: str) -> bool:
        return name.startswith(self._left_out) or bool(UNUSED_MODULES.fullmatch(name))

    def _unread_names(self) -> list[str]:
        names = self._stored.keys() - self._read_names
        return sorted(name for name in names if not BUFFERS.fullmatch(name))

    def _read(self, name: str, shape: tuple[int, ...], slices: tuple[int | slice, ...]) -> Tensor:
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
        if tensor.dtype not in FLOAT_DTYPES.values():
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
        *,
        slot: Slot | None = None,
    ) -> Tensor:
        whole = torch.empty(height, width, dtype=self._dtype, device=self._device)
        return whole[as_slice(rows), as_slice(columns)]

    def floats(self, name: str, *shape: int) -> Tensor:
        return torch.ones(shape)

    def bias(self, name: str, size: int) -> Tensor:
        return torch.zeros(size)

    def is_copy(self, name: str, original: str) -> bool:
        return True  # so that a tied head shares the embedding's memory

    def leave_out(self, module: str) -> None:
        """There are no stored tensors to account for."""


def as_slice(indexes: range | None) -> slice:
    return slice(None) if indexes is None else slice(indexes.start, indexes.stop)


def top_module(name: str) -> str:
    first = name.partition(".")[0]
    return "parts of layers" if first in ("layers", "h") else first


def list_tensors(names: Sequence[str]) -> str:
    """Name the first three tensors for a message, and count the rest."""
    listed = ", ".join(names[:3])
    return listed if len(names) <= 3 else f"{listed} and {len(names) - 3} more tensors"


def unexpected_tensors(names: Sequence[str]) -> StartupError:
    return StartupError(
        f"the checkpoint has {list_tensors(names)}, which the model of config.json does not read: "
        "check that the two belong together"
    )
