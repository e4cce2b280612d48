"""What a schema from the registry can do, whichever its type."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tailrace_gateway.apis.encoding import Json


class SchemaError(Exception):
    """A schema is missing or cannot be used, and asking again would not change that."""


class SchemaText(NamedTuple):
    text: str
    # The schemas that it refers to, by the names that it uses. Each follows those that it needs.
    references: Mapping[str, str]


class Encoder(Protocol):
    @property
    def message_indexes(self) -> list[int] | None:
        """For Protobuf, where the message is in its file."""

    def constraint(self) -> Json:
        """A JSON schema whose instances `encode` accepts."""

    def required_fields(self) -> set[str]: ...

    def encode(self, value: Json) -> bytes:
        """The payload that follows the schema's id."""


class Codec(Protocol):
    """Its methods raise whatever their library does."""

    def decode(self, payload: bytes, message_indexes: Sequence[int] | None) -> Any: ...

    def encoder(self, message: str | None) -> Encoder: ...
