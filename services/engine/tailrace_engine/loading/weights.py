"""Reads a checkpoint's tensors one at a time, checking each against the config."""

import logging
import math
import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tailrace_engine.loading.files.stored import StoredTensor
from tailrace_engine.loading.quantized.decoders import DECODERS, MARKERS
from tailrace_engine.loading.quantized.scheme import Scheme
from tailrace_engine.loading.quantized.tensors import FLOATS, StoredMatrix, full_name
from tailrace_kernels.ops import dtype_name
from tailrace_kernels.quantized_weight import QuantizedWeight, UniformWeight, restore
from tailrace_shared.errors import StartupError

log = logging.getLogger(__name__)

# These are dropped from tensor names, since a checkpoint saved without its output head lacks them.
BASE_PREFIX = re.compile(
    r"(model\.)?(language|text)_model\.(model\.)?|(model|transformer|backbone)\.|"
)
# Older releases of Transformers saved these buffers, whose values follow from the config.
BUFFERS = re.compile(r"(.*\.)?(rotary_emb\.(inv_freq|cos_cached|sin_cached)|attn\.(masked_)?bias)")
# Modules for training, drafting or other tasks. They do not change the next token's logits.
UNUSED_MODULES = re.compile(
    r"(v_head|multiple_choice_head|medusa_head|h\.\d+\.(crossattention|ln_cross_attn))\..*"
)
# A quantized checkpoint has these in order to round activations or the KV cache, and we do not.
ACTIVATION_SCALES = re.compile(
    r".*[._](input|output|activation|q|k|v|kv|prob)_(global_scale|scale|scale_ub|zero_point)"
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
        transposed: bool = False,
    ) -> UniformWeight:
        """Return the given rows and columns of a [height, width] matrix, or all of them.

        It stays quantized if it is stored so. If not, `transposed` says that it is [width, height].
        """

    def floats(self, name: str, *shape: int) -> Tensor:
        """Return a small tensor whole, in float32."""

    def bias(self, name: str, size: int) -> Tensor:
        """Return a vector in float32, which is zero if it is absent."""

    def is_copy(self, name: str, original: str) -> bool:
        """Whether two tensors hold the same values."""

    def has_shape(self, name: str, *shape: int) -> bool:
        """Whether a stored tensor has this shape."""

    def leave_out(self, module: str) -> None:
        """Allow a module's tensors to stay unread. Start-up says so if the checkpoint has any."""


class Weights(WeightSource):
    """The tensors of a checkpoint's files.

    Every plain matrix is converted to `dtype`. If that is None, it is the type that most of them
    have. `renames` maps parts of the stored names to those that the model asks for. `scheme` says
    how the checkpoint is quantized.
    """

    def __init__(
        self,
        tensors: Sequence[StoredTensor],
        dtype: torch.dtype | None,
        renames: Mapping[str, str] | None = None,
        scheme: Scheme | None = None,
    ) -> None:
        self._renames = renames or {}
        self._scheme = scheme
        self._decode = DECODERS.get(scheme.layout) if scheme else None
        self._left_out: tuple[str, ...] = ()
        self._stored: dict[str, StoredTensor] = {}
        self._read_names: set[str] = set()
        self._absent_biases: set[str] = set()
        for stored in tensors:
            self._add(stored)
        self.dtype = dtype or self._commonest_dtype()

    def __contains__(self, name: str) -> bool:
        return name in self._stored or self._is_encoded(name)

    def matrix(
        self,
        name: str,
        height: int,
        width: int,
        rows: range | None = None,
        columns: range | None = None,
        *,
        slot: Slot | None = None,
        transposed: bool = False,
    ) -> UniformWeight:
        if self._is_encoded(name):
            whole: UniformWeight = self._decoded(name, height, width, slot, transposed=transposed)
        else:
            whole = self._read(name, (width, height) if transposed else (height, width), slot)
        if isinstance(whole, Tensor):
            matrix = whole.T if transposed else whole
            return matrix[as_slice(rows), as_slice(columns)].to(self.dtype)
        quantized = replace(whole[as_slice(rows)], dtype=self.dtype)
        if columns is None or len(columns) == width:
            return quantized
        return quantized.select_inputs(torch.arange(columns.start, columns.stop))

    def floats(self, name: str, *shape: int) -> Tensor:
        if self._is_encoded(name) and len(shape) == 2:  # a router may be quantized
            return restore(self.matrix(name, shape[0], shape[1]))
        return restore(self._read(name, shape)).clone()

    def bias(self, name: str, size: int) -> Tensor:
        if name in self._stored:
            return self.floats(name, size)
        # Transformers allows this too. A Qwen that was converted to Llama has none for o_proj.
        self._absent_biases.add(name)
        return torch.zeros(size)

    def is_copy(self, name: str, original: str) -> bool:
        if self._is_encoded(name) or self._is_encoded(original):
            return False
        self._read_names.add(name)
        return are_equal(self._stored[name], self._stored[original])

    def has_shape(self, name: str, *shape: int) -> bool:
        return name in self._stored and self._stored[name].shape == shape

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
            if name.endswith(".bias") and not restore(stored.load()).any():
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
        if first != stored and not are_equal(first, stored):
            raise StartupError(
                f"{first.name} in {first.path.name} and {stored.name} in {stored.path.name} are "
                "two values for one tensor: save the checkpoint again"
            )

    def _commonest_dtype(self) -> torch.dtype:
        """Count by size, so that neither routers nor the scales of quantized matrices decide it."""
        sizes: Counter[torch.dtype | None] = Counter()
        for name, stored in self._stored.items():
            if len(stored.shape) > 1 and "scale" not in name.rpartition(".")[2]:
                sizes[stored.dtype] += math.prod(stored.shape)
        return max(FLOATS, key=sizes.__getitem__)

    def _is_unused(self, name: str) -> bool:
        return name.startswith(self._left_out) or bool(UNUSED_MODULES.fullmatch(name))

    def _unread_names(self) -> list[str]:
        names = self._stored.keys() - self._read_names
        if self._decode:
            names = {name for name in names if not ACTIVATION_SCALES.fullmatch(name)}
        return sorted(name for name in names if not BUFFERS.fullmatch(name))

    def _is_encoded(self, name: str) -> bool:
        """Whether it is a matrix that is stored as several tensors."""
        return bool(self._decode) and any(full_name(name, key) in self._stored for key in MARKERS)

    def _decoded(
        self, name: str, height: int, width: int, slot: Slot | None, *, transposed: bool
    ) -> QuantizedWeight:
        assert self._scheme is not None
        assert self._decode is not None
        if transposed and name in self._stored:
            raise StartupError(f"{name} is both quantized and transposed, which is not supported")

        def load(part: str) -> Tensor:
            stored = self._find(part)
            is_stacked = slot is not None and math.prod(stored.shape) > 1
            if slot and is_stacked and stored.shape[0] != slot.num_matrices:
                raise wrong_shape(part, stored.shape, f"{slot.num_matrices} experts")
            tensor = stored.load(slot.position if slot and is_stacked else None)
            assert isinstance(tensor, Tensor)
            return tensor

        sizes = self._scheme.group_sizes
        return self._decode(StoredMatrix(name, height, width, sizes, self._stored, load))

    def _find(self, name: str) -> StoredTensor:
        if name not in self._stored:
            raise StartupError(f"the checkpoint has no tensor {name}: check that it is complete")
        self._read_names.add(name)
        return self._stored[name]

    def _read(self, name: str, shape: tuple[int, ...], slot: Slot | None = None) -> UniformWeight:
        stored = self._find(name)
        if slot:
            shape = (slot.num_matrices, *shape)
        if stored.shape != shape:
            raise wrong_shape(name, stored.shape, shape)
        tensor = stored.load(slot.position if slot else None)
        if isinstance(tensor, Tensor) and tensor.dtype not in FLOATS:
            raise StartupError(
                f"{name} is {dtype_name(tensor.dtype)}: use float32, float16 or bfloat16 weights, "
                "or a quantized checkpoint with its scales and its quantization_config"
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
        transposed: bool = False,
    ) -> Tensor:
        whole = torch.empty(height, width, dtype=self._dtype, device=self._device)
        return whole[as_slice(rows), as_slice(columns)]

    def floats(self, name: str, *shape: int) -> Tensor:
        return torch.ones(shape)

    def bias(self, name: str, size: int) -> Tensor:
        return torch.zeros(size)

    def is_copy(self, name: str, original: str) -> bool:
        return True  # so that a tied head shares the embedding's memory

    def has_shape(self, name: str, *shape: int) -> bool:
        return True

    def leave_out(self, module: str) -> None:
        """There are no stored tensors to account for."""


class DummyWeights(EmptyWeights):
    """Random matrices, which are the same on every rank and at every start."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype, torch.device("cpu"))

    def matrix(
        self,
        name: str,
        height: int,
        width: int,
        rows: range | None = None,
        columns: range | None = None,
        *,
        slot: Slot | None = None,
        transposed: bool = False,
    ) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(repr((name, slot)).encode()))
        bound = width**-0.5
        whole = super().matrix(name, height, width).uniform_(-bound, bound, generator=generator)
        return whole[as_slice(rows), as_slice(columns)]

    def floats(self, name: str, *shape: int) -> Tensor:
        """A router is random too, or else every token would go to the same experts."""
        if len(shape) == 2:
            return self.matrix(name, shape[0], shape[1]).float()
        return super().floats(name, *shape)


def is_within(stored: StoredTensor, modules: Sequence[str]) -> bool:
    """Whether the tensor belongs to one of the model's outermost modules."""
    return BASE_PREFIX.sub("", stored.name, count=1).partition(".")[0] in modules


def are_equal(a: StoredTensor, b: StoredTensor) -> bool:
    first = a.load()
    second = b.load()
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first, second.to(first.dtype))
    return torch.equal(restore(first), restore(second))


def wrong_shape(name: str, shape: tuple[int, ...], implied: object) -> StartupError:
    return StartupError(
        f"{name} has the shape {shape}, but config.json implies {implied}: "
        "check that the two belong together"
    )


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
