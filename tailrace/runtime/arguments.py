"""How commands name their models."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tailrace_shared.errors import StartupError
from tailrace_shared.settings import ModelSettings

if TYPE_CHECKING:
    from tailrace_shared.checkpoint import Checkpoint

ModelArgument = Annotated[
    str | None, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")
]
ModelOption = Annotated[
    str | None, typer.Option("--model", help="The same as MODEL. Default: TAILRACE_MODEL.")
]
ModelsOption = Annotated[
    list[str],
    typer.Option(
        "--model",
        metavar="[NAME=]MODEL",
        envvar="TAILRACE_MODEL",
        help="Once for each model. NAME is its engines' first --served-model-name.",
    ),
]


def one_model(argument: str | None, option: str | None) -> str:
    given = ({argument, option} - {None, ""}) or ({os.environ.get("TAILRACE_MODEL")} - {None, ""})
    if len(given) != 1:
        raise StartupError("name one model, for example HuggingFaceTB/SmolLM2-360M-Instruct")
    return str(given.pop())


def find_models(models: list[str], settings: ModelSettings) -> "list[Checkpoint]":
    from tailrace_shared.checkpoint import Checkpoint

    if len(models) > 1 and (settings.served_model_name or settings.tokenizer or settings.revision):
        raise StartupError(
            "--served-model-name, --tokenizer and --revision need a single --model; "
            "with several, use --model NAME=FOLDER"
        )
    found = []
    for model in models:
        name, _, source = model.partition("=")
        if source and not Path(model).exists():
            found.append(Checkpoint.find(source, replace(settings, served_model_name=(name,))))
        else:
            found.append(Checkpoint.find(model, settings))
    names = [name for checkpoint in found for name in checkpoint.names]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise StartupError(f"two models are named {repeated[0]}: use --model NAME=MODEL")
    return found
