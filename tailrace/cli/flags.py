"""Makes Typer options out of settings classes, and reads command lines as vLLM does."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Annotated, Any, get_origin

import typer

from tailrace_shared.settings import Settings, flag, parse_size

TAKES_SEVERAL = ("--served-model-name", "--lora-modules", "--api-key")


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter that is a Settings class by one option for each of its fields."""
    parameters = inspect.signature(command).parameters.values()
    groups = {each.name: each.annotation for each in parameters if is_group(each.annotation)}

    @functools.wraps(command)
    def run(**values: Any) -> None:
        built = {name: build(group, values) for name, group in groups.items()}
        command(**values, **built)

    plain = [each for each in parameters if each.name not in groups]
    options = [each for group in groups.values() for each in options_of(group)]
    run.__signature__ = inspect.Signature(plain + options)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in plain + options}
    return run


def is_group(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Settings)


def options_of(group: Any) -> Iterator[inspect.Parameter]:
    for field in dataclasses.fields(group):
        yield from options_of(field.type) if is_group(field.type) else [option(group, field)]


def option(group: type[Settings], field: dataclasses.Field[Any]) -> inspect.Parameter:
    name, kind, default = flag(field.name), field.type, field.default
    extra: dict[str, Any] = {}
    if kind is bool:
        name += f"/--no-{name[2:]}"
    elif get_origin(kind) is tuple:
        kind, default = list[str] | None, None
    elif field.metadata.get("size"):
        extra = {"parser": size, "metavar": "SIZE"}
    panel = group.__name__.removesuffix("Settings")
    info = typer.Option(
        name,
        help=field.metadata["help"],
        envvar=f"TAILRACE_{field.name.upper()}",
        show_envvar=False,
        rich_help_panel=panel,
        **extra,
    )
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[kind, info],
    )


def size(text: object) -> int:
    try:
        return parse_size(str(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def build(group: Any, values: dict[str, Any]) -> Any:
    given = {
        field.name: build(field.type, values) if is_group(field.type) else values.pop(field.name)
        for field in dataclasses.fields(group)
    }
    return group(
        **{k: tuple(v) if isinstance(v, list) else v for k, v in given.items() if v is not None}
    )


def normalise(arguments: list[str]) -> list[str]:
    """Allow underscores in flags, and several values after one that takes them."""
    result: list[str] = []
    for argument in arguments:
        if argument.startswith("--"):
            name, equals, value = argument.partition("=")
            argument = name.replace("_", "-") + equals + value
        elif len(result) > 1 and result[-2] in TAKES_SEVERAL and not argument.startswith("-"):
            result.append(result[-2])
        result.append(argument)
    return result
