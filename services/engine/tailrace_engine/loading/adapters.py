"""Reads PEFT's LoRA adapters."""

import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tailrace_engine.loading.adapter_config import LoraConfig, unsupported
from tailrace_shared.checkpoint import fetch_adapter, read_json
from tailrace_shared.errors import StartupError, first_line

log = logging.getLogger(__name__)

TENSOR = re.compile(
    r"base_model\.model\.(?P<prefix>model\.|transformer\.|)(?P<module>.+)\.lora_(?P<half>[AB])\.weight"
)


class Update(NamedTuple):
    """A module's matrix gains b @ a."""

    adapter: int  # from 1
    a: Tensor
    b: Tensor


class Adapter:
    def __init__(self, number: int, source: str) -> None:
        self._number = number
        self._source = source
        folder = fetch_adapter(source)
        self._config = LoraConfig(source, read_json(folder / "adapter_config.json"))
        try:
            tensors = load_file(folder / "adapter_model.safetensors")
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot read the adapter {source}: {first_line(error)}") from error
        if not tensors:
            raise StartupError(f"the adapter {source} has no tensors: save it again")
        self._prefix = ""  # of the modules' names in Transformers
        self._updates: dict[str, Update] = {}
        self._unchanged: list[str] = []
        try:
            for name in tensors:
                self._read(name, tensors)
        except (re.error, TypeError, ValueError, AttributeError) as error:
            raise StartupError(
                f"the adapter {source} has a bad value in adapter_config.json: {first_line(error)}"
            ) from error

    def take(self, module: str, outputs: int, inputs: int) -> Update | None:
        update = self._updates.pop(module, None)
        if update is None:
            if self._config.targets(self._prefix + module):
                self._unchanged.append(module)
            return None
        rank = len(update.a)
        if update.a.shape != (rank, inputs) or update.b.shape != (outputs, rank):
            raise StartupError(
                f"the adapter {self._source} has another shape for {module}: "
                "serve it with the model that it was trained on"
            )
        return update

    def check_all_taken(self) -> None:
        if self._updates:
            raise unsupported(self._source, min(self._updates))
        if self._unchanged and self._config.starts_random:
            raise StartupError(
                f"the adapter {self._source} has no tensors for {self._unchanged[0]}, which PEFT "
                "would fill at random: save it again"
            )

    def warn(self) -> None:
        if self._unchanged:
            log.warning(
                "The adapter %s has no tensors for %d of its target_modules, such as %s. They stay "
                "unchanged, as in PEFT.",
                self._source,
                len(self._unchanged),
                self._unchanged[0],
            )
        if self._config.ignored_keys:
            log.warning(
                "The config of the adapter %s has %s, which Tailrace ignores.",
                self._source,
                ", ".join(self._config.ignored_keys),
            )

    def _read(self, name: str, tensors: dict[str, Tensor]) -> None:
        match = TENSOR.fullmatch(name)
        other = re.sub(r"lora_[AB]", "lora_B" if "lora_A" in name else "lora_A", name)
        if not match or other not in tensors or not tensors[name].is_floating_point():
            raise unsupported(self._source, name)
        if match["half"] == "B":
            return
        self._prefix = match["prefix"]
        module = match["prefix"] + match["module"]
        if not self._config.targets(module) or match["module"] in self._updates:
            raise StartupError(
                f"the adapter {self._source} has tensors for {module}, which PEFT would not load: "
                "check target_modules, exclude_modules and layers_to_transform"
            )
        a = tensors[name].float()
        if len(a) != self._config.rank(module):
            raise StartupError(
                f"the adapter {self._source} has the rank {len(a)} for {module}, but its r and "
                f"rank_pattern give {self._config.rank(module)}: check that they belong together"
            )
        b = tensors[other].float() * self._config.scaling(module)
        self._updates[match["module"]] = Update(self._number, a, b)


class Adapters:
    def __init__(self, sources: Sequence[str] = ()) -> None:
        self._adapters = [Adapter(number, source) for number, source in enumerate(sources, 1)]

    def take(self, module: str, outputs: int, inputs: int) -> list[Update]:
        updates = (adapter.take(module, outputs, inputs) for adapter in self._adapters)
        return [update for update in updates if update]

    def check_all_taken(self) -> None:
        for adapter in self._adapters:
            adapter.check_all_taken()

    def warn(self) -> None:
        for adapter in self._adapters:
            adapter.warn()
