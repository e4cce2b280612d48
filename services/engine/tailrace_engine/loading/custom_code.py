"""Finds the Python code that a checkpoint carries, which may make it another model."""

import logging
import re
from typing import Any

from tailrace_shared.checkpoint import Checkpoint

log = logging.getLogger(__name__)

CUSTOM_GENERATE = "custom_generate/generate.py"
CLASS_SUFFIXES = ("config", "model", "forcausallm", "lmheadmodel")


def references(raw: dict[str, Any], auto_class: str) -> list[str]:
    """Return the classes that `auto_map` puts in place of Transformers' model and config."""
    auto_map = raw.get("auto_map")
    if not isinstance(auto_map, dict):
        return []
    return [str(auto_map[name]) for name in (auto_class, "AutoConfig") if auto_map.get(name)]


def is_copy_of_transformers(reference: str, model_type: str) -> bool:
    """Whether a reference, such as `owner/repo--module.Class`, has Transformers' own names.

    Some repositories carry a copy of Transformers' source, for releases that lacked the family.
    """
    without_repo = reference.rpartition("--")[2]
    module, _, class_name = without_repo.partition(".")
    family = model_type.replace("-", "_")
    unversioned = re.sub(r"_v\d+$", "", family)  # DeepSeek's files leave the version out
    if not re.fullmatch(f"(modeling|configuration)_({family}|{unversioned})", module):
        return False
    stem = family.replace("_", "")
    return any(class_name.lower() == stem + suffix for suffix in CLASS_SUFFIXES)


def warn_not_run(classes: list[str]) -> None:
    if classes:
        log.warning(
            "auto_map names %s, which is not run: the model is served as Transformers' own class.",
            " and ".join(classes),
        )


def warn_of_custom_generate(checkpoint: Checkpoint) -> None:
    if not checkpoint.trust_remote_code:
        return
    checkpoint.fetch_more([CUSTOM_GENERATE])
    if (checkpoint.folder / CUSTOM_GENERATE).is_file():
        log.warning("%s is not run: Tailrace does its own sampling.", CUSTOM_GENERATE)
