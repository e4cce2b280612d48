"""Reads PEFT's LoRA adapters."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tailrace_shared.checkpoint import fetch_adapter, read_json
from tailrace_shared.errors import StartupError, first_line

TENSOR = re.compile(r"base_model\.model\.(?:model\.|transformer\.)?(.+)\.lora_([AB])\.weight")
UNSUPPORTED = ("use_dora", "lora_bias", "alora_invocation_tokens", "layer_replication")


class Update(NamedTuple):
    """A module's matrix gains b @ a."""

    adapter: int  # from 1
    a: Tensor
    b: Tensor


class Adapters:
    def __init__(self, sources: Sequence[str] = ()) -> None:
        self._sources = sources
        self._updates: dict[str, list[Update]] = {}
        for number, source in enumerate(sources, 1):
            self._read(number, source, fetch_adapter(source))

    def take(self, module: str, outputs: int, inputs: int) -> list[Update]:
        updates = self._updates.pop(module, [])
        for adapter, a, b in updates:
            if (b.shape, a.shape) != ((outputs, len(a)), (len(a), inputs)):
                raise StartupError(
                    f"the adapter {self._sources[adapter - 1]} has another shape for {module}: "
                    "serve it with the model that it was trained on"
                )
        return updates

    def check_all_taken(self) -> None:
        for module, (update, *_) in self._updates.items():
            raise unsupported(self._sources[update.adapter - 1], module)

    def _read(self, number: int, source: str, folder: Path) -> None:
        config = read_json(folder / "adapter_config.json")
        if config.get("peft_type") != "LORA":
            raise unsupported(source, f"peft_type {config.get('peft_type')}")
        for option in filter(config.get, UNSUPPORTED):
            raise unsupported(source, option)
        try:
            tensors = load_file(folder / "adapter_model.safetensors")
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot read the adapter {source}: {first_line(error)}") from error
        for name, a in tensors.items():
            other = re.sub(r"lora_[AB]", "lora_B" if "lora_A" in name else "lora_A", name)
            if not (match := TENSOR.fullmatch(name)) or other not in tensors:
                raise unsupported(source, name)
            if match[2] == "A":
                b = tensors[other].float() * scaling(config, name.rsplit(".", 2)[0], len(a))
                self._updates.setdefault(match[1], []).append(Update(number, a.float(), b))


def scaling(config: dict[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    alpha = next(own, config.get("lora_alpha", 8))
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def unsupported(source: str, what: str) -> StartupError:
    return StartupError(
        f"the adapter {source} uses {what}: only plain LoRA on the attention and MLP matrices is "
        "supported; merge it into the model instead"
    )
