"""Jinja templates over a record. A record's text is only ever a value in them, never source."""

import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tailrace_gateway.frontend.templates.markers import Markers
from tailrace_gateway.pipelines.definition.source import FieldError, Place
from tailrace_gateway.pipelines.formats.plain import dump_json
from tailrace_shared.errors import RequestError, first_line

Variables = Mapping[str, Any]
RECORD_VARIABLES = "value", "key", "headers"


class Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """A record's field named `items` or `values` comes before the dictionary's method."""
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


def to_json(value: Any) -> str:
    """Jinja's own filter escapes for HTML, which a model would read as noise."""
    return dump_json(defined(value)).decode()


def as_text(value: Any) -> Any:
    """Null prints as nothing, and lists and objects print as JSON."""
    if value is None:
        return ""
    return to_json(value) if isinstance(value, bool | dict | list) else value


def defined(value: Any) -> Any:
    """Raise Jinja's error for a name that is not defined, and make lists of filters' results."""
    if isinstance(value, jinja2.Undefined):
        str(value)
    if isinstance(value, dict):
        return {key: defined(member) for key, member in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [defined(member) for member in value]
    return value


ENVIRONMENT = Environment(
    undefined=jinja2.StrictUndefined, finalize=as_text, keep_trailing_newline=True
)
ENVIRONMENT.filters["tojson"] = to_json


class Template:
    """One string of a pipeline file."""

    def __init__(self, source: str, place: Place, variables: Collection[str]) -> None:
        self._source = source
        self._field = ".".join(map(str, place))
        self._for_markers = lru_cache(4)(self._hide_own_markers)
        try:
            tree = ENVIRONMENT.parse(source)
            used = meta.find_undeclared_variables(tree)
            self._text = ENVIRONMENT.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise FieldError(place, f"the template is wrong: {error.message}") from None
        unknown = used - set(variables)
        if unknown:
            raise FieldError(place, f"{min(unknown)} is not one of {', '.join(variables)}")
        self._expression = lone_expression(source.strip())
        self.is_expression = self._expression is not None

    def value(self, variables: Variables) -> Any:
        """A lone expression gives its value, of whatever type. Any other template gives text."""
        try:
            if self._expression:
                module: Any = self._expression.make_module(dict(variables))
                return defined(module.result)
            return self._text.render(variables)
        except Exception as error:  # A template is a program, and may raise anything.
            raise self._failure(error) from error

    def prompt(self, variables: Variables, markers: Markers) -> str:
        """Text in which only the file's own words can be the model's markers."""
        template, hidden = self._for_markers(markers)
        try:
            text = template.render(variables)
        except Exception as error:
            raise self._failure(error) from error
        text = markers.disarm(text)
        for stand_in, marker in hidden.items():
            text = text.replace(stand_in, marker)
        return markers.seal(text)

    def _hide_own_markers(self, markers: Markers) -> tuple[jinja2.Template, dict[str, str]]:
        """Give each marker in the file's literal text a stand-in that no record can guess."""
        hidden = {}

        def hide(match: re.Match[str]) -> str:
            stand_in = str(secrets.randbits(128))
            hidden[stand_in] = match[0]
            return stand_in

        tree = ENVIRONMENT.parse(self._source)
        for literal in tree.find_all(nodes.TemplateData):
            literal.data = markers.pattern.sub(hide, literal.data)
        return ENVIRONMENT.from_string(tree), hidden

    def _failure(self, error: Exception) -> RequestError:
        cause = f"{self._field} cannot be rendered"
        return RequestError(f"{cause}: {first_line(error)}", cause=cause)


def lone_expression(source: str) -> jinja2.Template | None:
    """If the source is only `{{ x }}`, a template that sets `result` to x."""
    match ENVIRONMENT.parse(source).body:
        case [nodes.Output(nodes=[expression])] if not isinstance(expression, nodes.TemplateData):
            assignment = nodes.Assign(nodes.Name("result", "store"), expression, lineno=1)
            return ENVIRONMENT.from_string(nodes.Template([assignment], lineno=1))
    return None


def is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def compile_strings(data: Any, place: Place, variables: Collection[str]) -> Any:
    """A copy of JSON data in which each string is a Template."""
    if isinstance(data, str):
        return Template(data, place, variables)
    if isinstance(data, dict):
        return {key: compile_strings(each, (*place, key), variables) for key, each in data.items()}
    if isinstance(data, list):
        return [compile_strings(each, (*place, i), variables) for i, each in enumerate(data)]
    return data


def fill(data: Any, render: Callable[[Template], Any]) -> Any:
    """A copy of the data in which each Template is rendered."""
    if isinstance(data, Template):
        return render(data)
    if isinstance(data, dict):
        return {key: fill(each, render) for key, each in data.items()}
    if isinstance(data, list):
        return [fill(each, render) for each in data]
    return data
