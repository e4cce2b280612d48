"""The rules by which every part of a request is parsed and its errors are worded."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from pydantic import (
    BaseModel,
    GetCoreSchemaHandler,
    ValidationError,
    WrapValidator,
    model_validator,
)

from tailrace_shared.errors import RequestError

# Fields that vLLM has and we lack. Each maps to its values that ask for nothing, which we accept.
Unsupported = dict[str, tuple[object, ...]]


def one_of(forms: str) -> WrapValidator:
    """Give a union one error that lists its `forms`, in place of an error for each member."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {forms}") from None

    return WrapValidator(validate)


def stop_at_first_error(schema: Any) -> None:
    """Pydantic would make an error for each of a million bad items, and we show only one."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        for key, member in schema.items():
            if key not in ("default", "metadata"):
                stop_at_first_error(member)
    elif isinstance(schema, list | tuple):
        for member in schema:
            stop_at_first_error(member)


def is_exactly(value: object, other: object) -> bool:
    """To Python 0 equals False, but a count of 0 can ask for something where False does not."""
    return type(value) is type(other) and value == other


class Body(BaseModel):
    """Unknown fields are ignored, null means absent, and `unsupported` fields are refused."""

    unsupported: ClassVar[Unsupported] = {}

    @classmethod
    def parse(cls, data: object) -> Self:
        """Validate parsed JSON, or raise a RequestError that names the first bad field."""
        if not isinstance(data, dict):
            raise RequestError("the request must be a JSON object")
        try:
            return cls.model_validate(data)
        except ValidationError as errors:
            error = errors.errors(include_input=False, include_url=False)[0]
            path = [str(key) for key in error["loc"]]
            message = error["msg"].removeprefix("Value error, ")
            param = path[0] if path else None
            raise RequestError(f"{'.'.join(path)}: {message}", param) from None

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        stop_at_first_error(handler.resolve_ref_schema(schema))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse_unsupported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {name: value for name, value in data.items() if value is not None}
        for name in sorted(cls.unsupported.keys() & data.keys()):
            if not any(is_exactly(data[name], harmless) for harmless in cls.unsupported[name]):
                raise RequestError(f"{name} is not supported", name)
        return data
