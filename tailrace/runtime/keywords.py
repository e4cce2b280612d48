"""Builds settings from keyword arguments: those of `LLM`, or a command's parsed flags."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from tailrace_shared.settings import Settings, parse_size

S = TypeVar("S", bound=Settings)
AUTO = "auto", "-1"


def is_settings_class(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Settings)


def setting_names(settings_class: Any) -> Iterator[str]:
    for field in dataclasses.fields(settings_class):
        if is_settings_class(field.type):
            yield from setting_names(field.type)
        else:
            yield field.name


def take_settings(settings_class: type[S], keywords: dict[str, Any]) -> S:
    """Build the settings, and remove from `keywords` those that they use.

    A keyword that is missing or None keeps its default. Nested settings use the same keywords.
    """
    values = {}
    for field in dataclasses.fields(settings_class):
        annotation: Any = field.type
        if is_settings_class(annotation):
            values[field.name] = take_settings(annotation, keywords)
            continue
        value = keywords.pop(field.name, None)
        if value is not None:
            values[field.name] = convert(value, field)
    return settings_class(**values)


def convert(value: Any, field: dataclasses.Field[Any]) -> Any:
    """Accept the forms that vLLM's scripts use, such as a dict or a torch dtype."""
    if get_origin(field.type) is tuple:
        return to_tuple(value)
    if get_origin(field.type) is Literal:
        return to_choice(value, field)
    if isinstance(value, dict):
        return json.dumps(value)
    if field.metadata.get("auto") and str(value) in AUTO:
        return None
    if field.metadata.get("json") and not isinstance(value, str):
        raise ValueError(f"{field.name} must be a dict, not {type(value).__name__}")
    if field.name == "device_ids" and not isinstance(value, str):
        return ",".join(map(str, value))
    if isinstance(value, Path):
        return str(value)
    if field.metadata.get("size"):
        return parse_size(str(value))
    return value


def to_tuple(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    if isinstance(value, dict):
        return tuple(f"{name}={member}" for name, member in value.items())
    return tuple(value)


def to_choice(value: object, field: dataclasses.Field[Any]) -> str:
    choices = get_args(field.type)
    choice = str(value).removeprefix("torch.")
    if choice not in choices:
        raise ValueError(f"{field.name} must be one of {', '.join(choices)}, not {choice!r}")
    return choice
