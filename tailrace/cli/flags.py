"""Makes Typer options out of settings classes, and reads command lines as vLLM does."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, get_origin

import typer

from tailrace.runtime.keywords import AUTO, is_settings_class, take_settings
from tailrace_shared.settings import Settings, flag, parse_size

FLAGS_WITH_SEVERAL_VALUES = ("--served-model-name", "--lora-modules", "--api-key", "--api-key-name")


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter that is a settings class by one option for each of its fields."""
    plain_parameters = []
    settings_classes = {}
    options: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if is_settings_class(parameter.annotation):
            settings_classes[parameter.name] = parameter.annotation
            options += options_of(parameter.annotation)
        else:
            plain_parameters.append(parameter)

    @functools.wraps(command)
    def run(**keywords: Any) -> None:
        settings = {}
        for name, settings_class in settings_classes.items():
            settings[name] = take_settings(settings_class, keywords)
        command(**keywords, **settings)

    # Typer reads a command's options from its signature and its annotations.
    parameters = plain_parameters + options
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def options_of(settings_class: Any) -> Iterator[inspect.Parameter]:
    for field in dataclasses.fields(settings_class):
        if is_settings_class(field.type):
            yield from options_of(field.type)
        else:
            yield option_for(settings_class, field)


def option_for(settings_class: type[Settings], field: dataclasses.Field[Any]) -> inspect.Parameter:
    name = flag(field.name)
    annotation = field.type
    default = field.default
    parsing: dict[str, Any] = {}
    if annotation is bool:
        name = f"{name}/--no-{name.removeprefix('--')}"
    elif get_origin(annotation) is tuple:
        # To Typer, a tuple has a fixed length, and a list is a flag that may be repeated.
        annotation = list[str] | None
        default = None
    elif field.metadata.get("auto"):
        parsing = {"parser": size_or_auto_option, "metavar": "SIZE"}
    elif field.metadata.get("json"):
        parsing = {"metavar": "JSON"}
    elif field.metadata.get("size"):
        parsing = {"parser": size_option, "metavar": "SIZE"}
    option = typer.Option(
        name,
        help=field.metadata["help"],
        envvar=f"TAILRACE_{field.name.upper()}",
        show_envvar=False,
        rich_help_panel=settings_class.__name__.removesuffix("Settings"),
        **parsing,
    )
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[annotation, option],
    )


def size_option(text: object) -> int:
    """Parse a size for Typer, which also passes an option's default through its parser."""
    try:
        return parse_size(str(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def size_or_auto_option(text: object) -> int | None:
    return None if str(text) in AUTO else size_option(text)


def normalise(arguments: list[str]) -> list[str]:
    """Rewrite two forms that vLLM accepts and Typer does not.

    `--max_num_seqs` becomes `--max-num-seqs`, and `--api-key a b` becomes
    `--api-key a --api-key b`.
    """
    result: list[str] = []
    for argument in arguments:
        if argument.startswith("--"):
            # A dotted key is part of a JSON object, so it stays as it is.
            name = re.split("[=.]", argument)[0]
            result.append(name.replace("_", "-") + argument.removeprefix(name))
            continue
        last_flag = result[-2] if len(result) > 1 else ""
        if last_flag in FLAGS_WITH_SEVERAL_VALUES and not argument.startswith("-"):
            result.append(last_flag)
        result.append(argument)
    return result
