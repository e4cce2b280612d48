"""Reads PEFT's LoRA adapters."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tailrace_engine.layers.linear import Linear
from tailrace_engine.loading.adapter_config import LoraConfig, unsupported
from tailrace_engine.loading.parts import Part
from tailrace_engine.loading.weights import BASE_PREFIX
from tailrace_kernels.params import LoraUpdate
from tailrace_shared.checkpoint import Checkpoint, fetch_adapter, read_json
from tailrace_shared.errors import StartupError, first_line

log = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_ADAPTER_WEIGHTS = "adapter_model.bin"
TENSOR_NAME = re.compile(
    rf"base_model\.model\.(?P<prefix>{BASE_PREFIX.pattern})"
    r"(?P<module>.+)\.lora_(?P<factor>[AB])\.weight"
)


class Adapter:
    """Holds one adapter's updates until the layers that they belong to take them."""

    def __init__(self, number: int, source: str) -> None:
        self._number = number
        self._source = source
        folder = fetch_adapter(source)
        self._config = LoraConfig(source, read_json(folder / ADAPTER_CONFIG))
        try:
            tensors = load_file(folder / ADAPTER_WEIGHTS)
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot read the adapter {source}: {first_line(error)}") from error
        if not tensors:
            raise StartupError(f"the adapter {source} has no tensors: save it again")
        self._base_prefix = ""  # such as "model.", which names in the adapter's config start with
        self._updates: dict[str, LoraUpdate] = {}
        self._targets_without_tensors: list[str] = []
        try:
            for name in tensors:
                self._read(name, tensors)
        except (re.error, TypeError, ValueError, AttributeError) as error:
            raise StartupError(
                f"the adapter {source} has a bad value in {ADAPTER_CONFIG}: {first_line(error)}"
            ) from error

    def take(self, module: str, outputs: int, inputs: int) -> LoraUpdate | None:
        """Remove and return the update for a module whose matrix is [outputs, inputs]."""
        update = self._updates.pop(module, None)
        if update is None:
            if self._config.targets(self._base_prefix + module):
                self._targets_without_tensors.append(module)
            return None
        rank = len(update.a)
        if update.a.shape != (rank, inputs) or update.b.shape != (outputs, rank):
            raise StartupError(
                f"the adapter {self._source} has another shape for {module}: "
                "serve it with the model that it was trained on"
            )
        return update

    def check_all_taken(self) -> None:
        """Refuse an adapter that PEFT would apply differently. Call it when the model is loaded."""
        if self._updates:
            raise unsupported(self._source, min(self._updates))
        if self._targets_without_tensors and self._config.is_randomly_initialized:
            raise StartupError(
                f"the adapter {self._source} has no tensors for "
                f"{self._targets_without_tensors[0]}, which PEFT would fill at random: "
                "save it again"
            )

    def warn(self) -> None:
        if self._targets_without_tensors:
            log.warning(
                "The adapter %s has no tensors for %d of its target_modules, such as %s. They stay "
                "unchanged, as in PEFT.",
                self._source,
                len(self._targets_without_tensors),
                self._targets_without_tensors[0],
            )
        if self._config.ignored_keys:
            log.warning(
                "The config of the adapter %s has %s, which Tailrace ignores.",
                self._source,
                ", ".join(self._config.ignored_keys),
            )

    def _read(self, name: str, tensors: dict[str, Tensor]) -> None:
        """Check one tensor. If it is a module's A, keep it together with that module's B."""
        match = TENSOR_NAME.fullmatch(name)
        if not match or not tensors[name].is_floating_point():
            raise unsupported(self._source, name)
        other_factor = "B" if match["factor"] == "A" else "A"
        other_name = f"{name[: match.start('factor')]}{other_factor}.weight"
        if other_name not in tensors:
            raise unsupported(self._source, name)
        if match["factor"] == "B":
            return

        self._base_prefix = match["prefix"]
        module = match["module"]
        full_name = self._base_prefix + module
        if not self._config.targets(full_name) or module in self._updates:
            raise StartupError(
                f"the adapter {self._source} has tensors for {full_name}, which PEFT would not "
                "load: check target_modules, exclude_modules and layers_to_transform"
            )
        a = tensors[name].float()
        rank = self._config.rank(full_name)
        if len(a) != rank:
            raise StartupError(
                f"the adapter {self._source} has the rank {len(a)} for {full_name}, but its r and "
                f"rank_pattern give {rank}: check that they belong together"
            )
        b = tensors[other_name].float() * self._config.scaling(full_name)
        self._updates[module] = LoraUpdate(self._number, a, b)


class AdaptedMatrix:
    """A layer's fused matrix, and this rank's part of each adapter's updates of it."""

    def __init__(
        self, linear: Linear, prefix: str, parts: Sequence[Part], inputs: int, columns: range
    ) -> None:
        self.updates: list[LoraUpdate] = []
        self._linear = linear
        self._base_weight = linear.weight
        self._prefix = prefix
        self._parts = parts
        self._inputs = inputs
        self._columns = columns

    def take_from(self, adapter: Adapter) -> list[LoraUpdate]:
        """Cut the adapter's updates down to this rank, and place them in the fused matrix."""
        updates = []
        first_output = 0
        for part in self._parts:
            whole = adapter.take(self._prefix + part.module, part.outputs, self._inputs)
            if whole:
                a = whole.a[:, self._columns]
                updates.append(LoraUpdate(whole.adapter, a, part.select(whole.b), first_output))
            first_output += part.height
        return updates

    def apply(self, updates: list[LoraUpdate]) -> None:
        """These take the place of all earlier updates."""
        self.updates = updates
        self._linear.weight = self._linear.ops.pack_lora(self._base_weight, updates)


class Adapters:
    """All the adapters that are served with a model. `sources` are those that it starts with."""

    def __init__(self, sources: Sequence[str] = ()) -> None:
        self._adapters = [Adapter(number, source) for number, source in enumerate(sources, 1)]
        self._matrices: list[AdaptedMatrix] = []

    def attach(self, matrix: AdaptedMatrix) -> None:
        """Apply the first adapters to a matrix as it is loaded, and keep it for later ones."""
        self._matrices.append(matrix)
        matrix.apply([update for each in self._adapters for update in matrix.take_from(each)])

    def load(self, number: int, source: str) -> None:
        """All of the adapter is checked before any matrix changes."""
        adapter = Adapter(number, source)
        taken = [matrix.take_from(adapter) for matrix in self._matrices]
        adapter.check_all_taken()
        adapter.warn()
        for matrix, updates in zip(self._matrices, taken, strict=True):
            if updates:
                matrix.apply(matrix.updates + updates)

    def unload(self, number: int) -> None:
        for matrix in self._matrices:
            others = [update for update in matrix.updates if update.adapter != number]
            if len(others) < len(matrix.updates):
                matrix.apply(others)

    def check_all_taken(self) -> None:
        for adapter in self._adapters:
            adapter.check_all_taken()

    def warn(self) -> None:
        for adapter in self._adapters:
            adapter.warn()


def check_no_bundled_adapter(checkpoint: Checkpoint, served: Sequence[str] = ()) -> None:
    """Refuse an adapter in the model's own folder, unless it is one of those that are `served`.

    Transformers would apply it to every request, and Tailrace would not.
    """
    folder = Path(checkpoint.source).expanduser().resolve()
    if any(Path(source).expanduser().resolve() == folder for source in served):
        return
    if checkpoint.optional_config(ADAPTER_CONFIG) is None:
        return
    weight_files = [ADAPTER_WEIGHTS, PICKLED_ADAPTER_WEIGHTS]
    checkpoint.fetch_more(weight_files)
    if any((checkpoint.folder / name).is_file() for name in weight_files):
        raise StartupError(
            f"{checkpoint.source} holds an adapter ({ADAPTER_CONFIG}), which Transformers would "
            "apply: merge it, remove it if it is merged, or also name it in --lora-modules"
        )
