"""Schemas from Confluent's Schema Registry, and the framing that names one in each record."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

import structlog
from confluent_kafka.schema_registry import (
    AsyncSchemaRegistryClient,
    Schema,
    dual_schema_id_deserializer,
)
from confluent_kafka.schema_registry.common.serde import SchemaId
from confluent_kafka.schema_registry.error import SchemaRegistryError
from confluent_kafka.serialization import MessageField, SerializationContext

from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.pipelines.formats.avro import AvroCodec
from tailrace_gateway.pipelines.formats.codec import Codec, Encoder, SchemaError, SchemaText
from tailrace_gateway.pipelines.formats.json_schema import JsonSchemaCodec
from tailrace_gateway.pipelines.formats.protobuf import ProtobufCodec
from tailrace_gateway.settings import RegistrySettings
from tailrace_shared.bus.kafka.records import Record
from tailrace_shared.errors import StartupError, first_line

T = TypeVar("T")
log = structlog.get_logger()

SCHEMA_TYPES = {"avro": "AVRO", "protobuf": "PROTOBUF", "json-schema": "JSON"}
CODECS: dict[str, Callable[[SchemaText], Codec]] = {
    "AVRO": AvroCodec,
    "PROTOBUF": ProtobufCodec,
    "JSON": JsonSchemaCodec,
}
# A record's bytes can cause these, and so can a proxy or a wrong URL.
REFUSALS = HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND, HTTPStatus.UNPROCESSABLE_ENTITY
MAX_SCHEMA_ID = 2**31 - 1
TIMEOUT_SECONDS = 10
RETRY_SECONDS = 1


class OutputSchema(NamedTuple):
    prefix: bytes  # names the schema, at the start of each value
    encoder: Encoder

    def encode(self, value: Json) -> bytes:
        return self.prefix + self.encoder.encode(value)


class Registry:
    """While the registry cannot be reached, its methods wait, unless it is made to give up."""

    def __init__(self, settings: RegistrySettings, *, gives_up: bool = False) -> None:
        config: dict[str, Any] = {
            "url": settings.schema_registry_url,
            "ssl.ca.location": settings.schema_registry_ca_file,
            "timeout": TIMEOUT_SECONDS,
            "max.retries": 0,
        }
        if settings.schema_registry_username is not None:
            login = f"{settings.schema_registry_username}:{settings.schema_registry_password}"
            config["basic.auth.user.info"] = login
        try:
            self._client = AsyncSchemaRegistryClient(config)
        except (OSError, ValueError) as error:
            raise StartupError(f"the --schema-registry flags are wrong: {error}") from None
        self.problem: str | None = None  # why the last request failed, until one succeeds
        self._gives_up = gives_up
        self._codecs: dict[tuple[str, object], Codec] = {}
        self._loading = asyncio.Lock()

    async def decode(self, format_name: str, record: Record, field: str) -> Any:
        """`field` is "key" or "value". The schema's id is before its payload, or in a header."""
        schema_id = SchemaId(SCHEMA_TYPES[format_name])
        headers: Any = list(record.headers)
        context = SerializationContext(record.topic, MessageField(field), headers)
        try:
            payload = dual_schema_id_deserializer(getattr(record, field), context, schema_id)
        except Exception:  # The library raises several kinds for bytes that end too soon.
            raise SchemaError("it does not begin with the id of a schema") from None
        if (schema_id.id or 0) > MAX_SCHEMA_ID:
            raise SchemaError("it does not begin with the id of a schema")
        codec = await self._codec_with_id(schema_id)
        return codec.decode(payload.read(), schema_id.message_indexes)

    async def latest(self, format_name: str, subject: str, message: str | None) -> OutputSchema:
        schema_type = SCHEMA_TYPES[format_name]
        registered = await self._ask(lambda: self._client.get_latest_version(subject))
        codec = await self._compile(registered.schema, schema_type)
        try:
            encoder = codec.encoder(message)
        except ValueError as error:
            raise SchemaError(str(error)) from None
        schema_id = SchemaId(schema_type, registered.schema_id, None, encoder.message_indexes)
        return OutputSchema(schema_id.id_to_bytes(), encoder)

    async def _codec_with_id(self, schema_id: SchemaId) -> Codec:
        key = schema_id.schema_type, schema_id.guid or schema_id.id

        def fetch() -> Awaitable[Schema]:
            if schema_id.id is None:
                return self._client.get_schema_by_guid(str(schema_id.guid))
            return self._client.get_schema(schema_id.id)

        if key not in self._codecs:
            async with self._loading:  # One request serves all the records that wait for it.
                if key not in self._codecs:
                    schema = await self._ask(fetch)
                    self._codecs[key] = await self._compile(schema, schema_id.schema_type)
        return self._codecs[key]

    async def _compile(self, schema: Schema, schema_type: str) -> Codec:
        actual_type = schema.schema_type or "AVRO"
        if actual_type != schema_type:
            raise SchemaError(f"its schema is {actual_type}, not {schema_type}")
        if schema.rule_set and any(schema.rule_set.to_dict().values()):
            raise SchemaError("its schema has rules, such as encryption, which are not supported")
        references: dict[str, str] = {}
        await self._collect_references(schema, references)
        text = SchemaText(schema.schema_str or "", references)
        try:
            return await asyncio.to_thread(CODECS[schema_type], text)
        except Exception as error:  # Each library has errors of its own.
            raise SchemaError(f"its schema cannot be read: {first_line(error)}") from error

    async def _collect_references(self, schema: Schema, found: dict[str, str]) -> None:
        references: list[Any] = schema.references or []
        for each in references:
            if each.name not in found:
                fetch = partial(self._client.get_version, each.subject, each.version, deleted=True)
                referred = (await self._ask(fetch)).schema
                await self._collect_references(referred, found)
                found[each.name] = referred.schema_str or ""

    async def _ask(self, request: Callable[[], Awaitable[T]]) -> T:
        """A refusal counts only if the registry has just shown that it works."""
        is_known_to_work = False
        while True:
            try:
                answer = await request()
            except Exception as error:  # A proxy's page, for one, fails as bad JSON.
                if is_refusal(error) and is_known_to_work:
                    self.problem = None
                    raise SchemaError(f"the registry says: {first_line(error)}") from None
                is_known_to_work = is_refusal(error) and await self._works()
                if not is_known_to_work:
                    self._report(f"the Schema Registry failed: {first_line(error)}")
                    await asyncio.sleep(RETRY_SECONDS)
            else:
                self.problem = None
                return answer

    async def _works(self) -> bool:
        try:
            return "AVRO" in await self._client.get_schema_types()
        except Exception:
            return False

    def _report(self, problem: str) -> None:
        if self._gives_up:
            raise StartupError(problem)
        if problem != self.problem:
            log.warning("pipelines wait for the Schema Registry", cause=problem)
        self.problem = problem


def is_refusal(error: Exception) -> bool:
    return isinstance(error, SchemaRegistryError) and error.http_status_code in REFUSALS
