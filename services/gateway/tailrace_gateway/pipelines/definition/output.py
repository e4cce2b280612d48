"""The shape of an output record, and which part of it the model must write."""

from typing import Any

from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.pipelines.definition.request import RequestTemplate
from tailrace_gateway.pipelines.definition.source import FieldError, Place
from tailrace_gateway.pipelines.definition.spec import PLAIN_FORMATS, OutputSpec
from tailrace_gateway.pipelines.definition.templates import (
    RECORD_VARIABLES,
    Variables,
    compile_strings,
    fill,
)
from tailrace_gateway.pipelines.formats.codec import Encoder
from tailrace_shared.errors import RequestError

VARIABLES = (*RECORD_VARIABLES, "answer", "response")
DEFINITIONS = "$defs", "definitions"


class OutputShape:
    """An output holds the kept fields of the input, then the answer, then the file's `fields`.

    An answer with no field of its own is *spread*: each of its members is a field of the output.
    """

    def __init__(self, spec: OutputSpec, request: RequestTemplate) -> None:
        self._spec = spec
        self._request = request
        self._fields = compile_strings(spec.fields, ("output", "fields"), VARIABLES)
        self._registered_fields: list[str] | None = None
        self.answer_schema = closed(request.spec.schema_)
        has_registry = spec.format not in PLAIN_FORMATS
        is_object = (self.answer_schema or {}).get("type") == "object"
        self._registry_decides = (
            has_registry and request.spec.generates and spec.answer is not False
        )
        self._spreads = spec.answer is None and (is_object or self._registry_decides)
        self._answer_field = None
        if spec.answer is not False and not self._spreads:
            self._answer_field = spec.answer or request.kind.answer_field
        self._check()

    def fit_to(self, encoder: Encoder) -> None:
        """Check the shape against the output's schema in the registry, and constrain the model."""
        spec = self._spec
        registered = encoder.constraint()
        properties = registered.get("properties")
        if not properties:
            raise FieldError(("output", "subject"), "its schema must be a record with fields")
        given: dict[str, Place] = {name: ("output", "fields", name) for name in spec.fields}
        if spec.keep != "all":
            given |= dict.fromkeys(spec.keep, ("output", "keep"))
        if self._answer_field:
            given[self._answer_field] = ("output", "answer")
        for name, place in given.items():
            if name not in properties:
                raise FieldError(place, f"the output's schema has no field {name}")
        unfilled = encoder.required_fields() - given.keys()
        if unfilled and not self._spreads and spec.keep != "all":
            raise FieldError(("output",), f"nothing fills the schema's field {min(unfilled)}")
        self._registered_fields = list(properties)
        definitions = {key: registered[key] for key in DEFINITIONS if key in registered}
        if self._spreads:
            self.answer_schema = self._schema_of_rest(registered, set(given))
        elif self._registry_decides and not takes_any_text(properties[self._answer_field]):
            self._refuse_second_constraint()
            self.answer_schema = properties[self._answer_field] | definitions

    def kept(self, value: Any) -> Json:
        """The input's fields that go into the output. One that it lacks is left out."""
        keep = self._spec.keep
        if not keep:
            return {}
        if not isinstance(value, dict):
            raise RequestError("output.keep needs a value that is an object")
        names = (self._registered_fields or value) if keep == "all" else keep
        return {name: value[name] for name in names if name in value}

    def build(self, variables: Variables) -> Any:
        answer = variables["answer"]
        if self._spec.format == "text":
            return answer
        record = self.kept(variables["value"])
        if self._spreads:
            record |= answer
        elif self._answer_field:
            record[self._answer_field] = answer
        return record | fill(self._fields, lambda template: template.value(variables))

    def _schema_of_rest(self, registered: Json, given: set[str]) -> Json:
        rest = {name: each for name, each in registered["properties"].items() if name not in given}
        if not rest:
            raise FieldError(("output", "subject"), "its schema leaves no field for the answer")
        self._refuse_second_constraint()
        required = [name for name in registered.get("required", ()) if name in rest]
        changes = {"properties": rest, "required": required, "additionalProperties": False}
        return registered | {"type": "object"} | changes

    def _refuse_second_constraint(self) -> None:
        if "structured_outputs" in self._request.spec.body:
            place = "request", "body", "structured_outputs"
            raise FieldError(place, "the output's schema in the registry constrains the answer")

    def _check(self) -> None:
        spec = self._spec
        needless = {"message"} if spec.format != "protobuf" else set()
        if spec.format in PLAIN_FORMATS:
            needless.add("subject")
        if spec.format == "text":
            needless |= {"keep", "answer", "fields"}
        needless &= spec.model_fields_set
        if needless:
            place = "output", min(needless)
            raise FieldError(place, f"it does not apply to the format {spec.format}")
        if self._registry_decides and self._request.spec.schema_ is not None:
            raise FieldError(
                ("request", "schema"),
                "the output's schema in the registry constrains the answer. To use this one, set "
                "output.answer to false, and place the answer with output.fields",
            )
        if self._registry_decides and self._spreads and spec.keep == "all":
            raise FieldError(
                ("output", "keep"), "list the fields, since the model writes all the others"
            )
        if spec.answer is False and not spec.fields:
            raise FieldError(("output", "answer"), "with false, output.fields must hold the answer")


def closed(schema: Json | None) -> Json | None:
    """Unless the schema says otherwise, the model may add no field of its own choosing."""
    if schema and "properties" in schema:
        return {"type": "object", "additionalProperties": False} | schema
    return schema


def takes_any_text(schema: Any) -> bool:
    """For such a field the model writes freely, and not a string in JSON."""
    if not isinstance(schema, dict):
        return True
    rules = {key: value for key, value in schema.items() if key not in ("description", "title")}
    if rules.keys() == {"anyOf"}:
        return any(map(takes_any_text, rules["anyOf"]))
    return rules.keys() <= {"type"} and "string" in rules.get("type", "string")
