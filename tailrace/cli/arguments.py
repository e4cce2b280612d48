"""The arguments and options with which commands name their models."""

import os
from typing import Annotated

import typer

from tailrace_shared.errors import StartupError

ModelArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="MODEL", help="The model's name on the Hugging Face hub, or its folder."
    ),
]
ModelOption = Annotated[
    str | None,
    typer.Option(
        "--model", help="Another way to give MODEL. Default: the variable TAILRACE_MODEL."
    ),
]
ModelsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME=]MODEL",
        help="A model's name on the Hugging Face hub, or its folder. Clients ask for it by NAME.",
    ),
]
MoreModelsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--model", help="Another way to give a MODEL. Default: the variable TAILRACE_MODEL."
    ),
]
ModelsOption = Annotated[
    list[str],
    typer.Option(
        "--model",
        metavar="[NAME=]MODEL",
        envvar="TAILRACE_MODEL",
        help="A model's name on the Hugging Face hub, or its folder. Repeat the flag for each "
        "model. If its engines have a --served-model-name, give the first one as NAME.",
    ),
]


def one_model(argument: str | None, option: str | None) -> str:
    """The model that MODEL or --model names, or else the one that TAILRACE_MODEL names."""
    model = argument or option or os.environ.get("TAILRACE_MODEL")
    is_ambiguous = bool(argument and option and argument != option)
    if not model or is_ambiguous:
        raise StartupError("name one model, for example HuggingFaceTB/SmolLM2-360M-Instruct")
    return model


def all_models(arguments: list[str] | None, options: list[str] | None) -> list[str]:
    """A model that is named both ways counts once."""
    named = list(dict.fromkeys([*(arguments or ()), *(options or ())]))
    return named or [one_model(None, None)]
