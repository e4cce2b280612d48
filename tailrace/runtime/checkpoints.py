"""Finds the checkpoints that the models of a gateway or of `tailrace serve` name."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import ModelSettings, flag


def find_checkpoints(models: Sequence[str], settings: ModelSettings) -> list[Checkpoint]:
    """Each of `models` is MODEL or NAME=MODEL. No two may be served under one name."""
    if len(models) > 1 and (settings.served_model_name or settings.tokenizer or settings.revision):
        raise StartupError(
            "--served-model-name, --tokenizer and --revision need a single --model; "
            "with several, use --model NAME=FOLDER"
        )
    for name in "runner", "tokenizer_revision", "hf_overrides", "hf_config_path":
        if len(models) > 1 and getattr(settings, name) != getattr(ModelSettings(), name):
            raise StartupError(f"{flag(name)} needs a single model: serve that one apart")
    checkpoints = [find_checkpoint(model, settings) for model in models]
    names = [name for checkpoint in checkpoints for name in checkpoint.names]
    repeated = [name for name in names if names.count(name) > 1]
    if repeated:
        raise StartupError(f"two models are named {repeated[0]}: use --model NAME=MODEL")
    return checkpoints


def find_checkpoint(model: str, settings: ModelSettings) -> Checkpoint:
    name, _, source = model.partition("=")
    if source and not Path(model).exists():  # a folder's own name may have an equals sign
        return Checkpoint.find(source, replace(settings, served_model_name=(name,)))
    return Checkpoint.find(model, settings)
