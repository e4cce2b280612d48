"""Refuses a checkpoint that is more than its model type says: custom code, or an adapter."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError

log = logging.getLogger(__name__)

ADAPTER_WEIGHTS = ["adapter_model.safetensors", "adapter_model.bin"]
CUSTOM_GENERATE = "custom_generate/generate.py"


def custom_code(raw: dict[str, Any], auto_class: str) -> list[str]:
    """The classes that `auto_map` puts in place of Transformers' config and model."""
    auto_map = raw.get("auto_map")
    if not isinstance(auto_map, dict):
        return []
    return [str(auto_map[name]) for name in (auto_class, "AutoConfig") if auto_map.get(name)]


def is_copy_of_transformers(reference: str, model_type: str) -> bool:
    """Some repositories carry Transformers' own source, for releases that lacked the family."""
    module, _, name = reference.rpartition("--")[2].partition(".")
    family = model_type.replace("-", "_")
    if module not in (f"modeling_{family}", f"configuration_{family}"):
        return False
    roles = "config", "model", "forcausallm", "lmheadmodel"
    return name.lower() in (family.replace("_", "") + role for role in roles)


def warn_of_unused_code(references: list[str]) -> None:
    if references:
        log.warning(
            "auto_map names %s, which is not run: the model is served as Transformers' own class.",
            " and ".join(references),
        )


def warn_of_custom_generate(checkpoint: Checkpoint) -> None:
    if checkpoint.trust_remote_code:
        checkpoint.fetch_more([CUSTOM_GENERATE])
        if (checkpoint.folder / CUSTOM_GENERATE).is_file():
            log.warning("%s is not run: Tailrace does its own sampling.", CUSTOM_GENERATE)


def check_no_adapter(checkpoint: Checkpoint, served: Sequence[str] = ()) -> None:
    """Transformers applies an adapter that lies beside the weights. It may be `served` by name."""
    own = Path(checkpoint.source).expanduser().resolve()
    if any(Path(source).expanduser().resolve() == own for source in served):
        return
    if checkpoint.optional_config("adapter_config.json") is None:
        return
    checkpoint.fetch_more(ADAPTER_WEIGHTS)
    if any((checkpoint.folder / name).is_file() for name in ADAPTER_WEIGHTS):
        raise StartupError(
            f"{checkpoint.source} holds an adapter (adapter_config.json), which Transformers would "
            "apply: merge it, remove it if it is merged, or also name it in --lora-modules"
        )
