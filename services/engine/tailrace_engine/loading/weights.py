"""Reads a checkpoint's tensors one at a time, checking each against the config."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from tailrace_kernels.ops import dtype_name
from tailrace_shared.errors import StartupError, first_line

log = logging.getLogger(__name__)

T = TypeVar("T")
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# A checkpoint saved without its output head has names without these.
BASE_PREFIXES = ("model.", "transformer.")
# Older releases of Transformers saved these buffers, which follow from the config.
BUFFERS = re.compile(r"(.*\.)?(rotary_emb\.(inv_freq|cos_cached|sin_cached)|attn\.(masked_)?bias)")
# Parts for training, drafting or other tasks, which do not change the next token's logits.
SIDE_PARTS = re.compile(
    r"(v_head|multiple_choice_head|medusa_head|mtp|h\.\d+\.(crossattention|ln_cross_attn))\..*"
)


class Place(NamedTuple):
    path: Path
    name: str

    def load(self) -> Tensor:
        with safe_open(self.path, "pt") as file:
            tensor: Tensor = file.get_tensor(self.name)
        return tensor

    def equals(self, other: "Place") -> bool:
        ours = self.load()
        return torch.equal(ours, other.load().to(ours.dtype))


class Weights:
    def __init__(self, paths: list[Path], dtype: torch.dtype | None) -> None:
        self.dtype = dtype
        self._places: dict[str, Place] = {}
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
                self._add(Place(path, name))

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

    def bias(self, name: str, size: int) -> Tensor:
        """An absent one is zero, as in Transformers: Qwen in Llama's form has none for o_proj."""
        if name in self._places:
            return self.vector(name, size)
        self._absent_biases.add(name)
        return torch.zeros(size)

    def is_copy(self, name: str, original: str) -> bool:
        self._read_names.add(name)
        return self._places[name].equals(self._places[original])

    def check_all_read(self) -> None:
        """A bias of zeros may stay unread: some converters write one for every matrix."""
        unread = [
            self._places[name].name
            for name in self._unread()
            if not SIDE_PARTS.fullmatch(name)
            and (not name.endswith(".bias") or self._places[name].load().any())
        ]
        if unread:
            raise StartupError(
                f"the checkpoint has {some_of(unread)}, which the model of config.json does not "
                "read: check that the two belong together"
            )

    def warn(self) -> None:
        if side := list(filter(SIDE_PARTS.fullmatch, self._unread())):
            log.warning("The checkpoint has %s, which generation does not use.", some_of(side))
        if self._absent_biases:
            log.warning(
                "The checkpoint lacks %s. An absent bias is zero, as in Transformers.",
                some_of(sorted(self._absent_biases)),
            )

    def _add(self, place: Place) -> None:
        name = place.name.split(".", 1)[1] if place.name.startswith(BASE_PREFIXES) else place.name
        first = self._places.setdefault(name, place)
        if first != place and not first.equals(place):
            raise StartupError(
                f"{first.name} in {first.path.name} and {place.name} in {place.path.name} are two "
                "values for one tensor: save the checkpoint again"
            )

    def _unread(self) -> list[str]:
        names = self._places.keys() - self._read_names
        return sorted(name for name in names if not BUFFERS.fullmatch(name))

    def _read(self, name: str, shape: tuple[int, ...], kept: tuple[slice, ...]) -> Tensor:
        if name not in self._places:
            raise StartupError(f"the checkpoint has no tensor {name}: check that it is complete")
        self._read_names.add(name)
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


def some_of(names: Sequence[str]) -> str:
    listed = ", ".join(names[:3])
    return listed if len(names) <= 3 else f"{listed} and {len(names) - 3} more tensors"


def progress(layers: Iterable[T]) -> Iterable[T]:
    return tqdm(layers, desc="Loading", unit="layer", mininterval=0.5, leave=False)
