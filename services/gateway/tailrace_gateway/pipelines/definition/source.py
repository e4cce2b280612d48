"""Reads a pipeline file's YAML, and words errors with the line and the field."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from tailrace_gateway.pipelines.definition.spec import PipelineSpec
from tailrace_shared.errors import StartupError, first_line

Place = Sequence[str | int]  # the keys and indexes that lead to a field
MAX_FILE_BYTES = 1 << 20
WORDS_FOR_ERRORS = {
    "extra_forbidden": "there is no such field",
    "missing": "it is missing",
    "model_type": "must be a mapping of fields",
    "invalid-json-value": "must be a JSON value: put a date in quotes",
}


class FieldError(Exception):
    """A field of the file is wrong. `Source.error` adds the file's name and the line."""

    def __init__(self, place: Place, message: str) -> None:
        super().__init__(message)
        self.place = place


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                raw = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise StartupError(f"cannot read the pipeline file {path}: {error.strerror}") from None
        if len(raw) > MAX_FILE_BYTES:
            raise StartupError(f"{path} is too large to be a pipeline file")
        try:
            self._root = yaml.compose(raw, yaml.SafeLoader)
            self._refuse_repeated_keys(self._root, ())
            self._data = yaml.safe_load(raw)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise StartupError(f"{path} is not valid YAML: {first_line(error)}") from None

    def spec(self) -> PipelineSpec:
        try:
            return PipelineSpec.model_validate(self._data)
        except ValidationError as errors:
            # A misspelt field also makes the right one missing, and is the better clue.
            first = min(errors.errors(), key=lambda each: each["type"] != "extra_forbidden")
            message = WORDS_FOR_ERRORS.get(first["type"], first["msg"])
            raise self.error(first["loc"], message.removeprefix("Value error, ")) from None

    def error(self, place: Place, message: str) -> StartupError:
        """The line is that of the innermost part of `place` that the file has."""
        node = self._root
        line = node.start_mark.line if node else 0
        for step in place:
            child = children_of(node).get(str(step))
            if child:
                line, node = child
        field = ".".join(map(str, place)) or "the file"
        return StartupError(f"{self.path}, line {line + 1}: {field}: {message}")

    def _refuse_repeated_keys(self, node: Any, place: Place) -> None:
        """YAML would keep the last one in silence."""
        if isinstance(node, yaml.MappingNode):
            keys = [key.value for key, _ in node.value]
            for key in keys:
                if keys.count(key) > 1:
                    raise self.error((*place, key), "it is given twice")
        for step, (_, child) in children_of(node).items():
            self._refuse_repeated_keys(child, (*place, step))

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> StartupError:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = error.problem
        if problem == "found unhashable key":
            problem = "a value that begins with {{ must be in quotes"
        return StartupError(f"{self.path}, line {line}: this is not valid YAML: {problem}")


def children_of(node: Any) -> dict[str, tuple[int, Any]]:
    """The line and the node of each member, by its key or its index."""
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): (key.start_mark.line, value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return {str(index): (each.start_mark.line, each) for index, each in enumerate(node.value)}
    return {}
