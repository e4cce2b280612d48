"""Takes one record through a pipeline: decode, filter, render, ask the model, and encode."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from tailrace_gateway.apis.batch import LineIdentity, run_line
from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.frontend.catalog import Model
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.limits.checks import check_body_size
from tailrace_gateway.frontend.request import Caller
from tailrace_gateway.pipelines.calls import (
    MAX_RETRY_SECONDS,
    RETRY_SECONDS,
    RETRYABLE_STATUSES,
    caller_of,
)
from tailrace_gateway.pipelines.definition.files import PipelineFile
from tailrace_gateway.pipelines.definition.request import field_error
from tailrace_gateway.pipelines.definition.source import FieldError
from tailrace_gateway.pipelines.definition.templates import Variables
from tailrace_gateway.pipelines.formats import plain
from tailrace_gateway.pipelines.formats.codec import SchemaError
from tailrace_gateway.settings import RegistrySettings
from tailrace_shared.bus.kafka.records import Record, source_of
from tailrace_shared.errors import RequestError, StartupError

if TYPE_CHECKING:
    from tailrace_gateway.pipelines.formats.registry import Registry

T = TypeVar("T")

MAX_DETAIL_LENGTH = 1000


def open_registry(
    files: list[PipelineFile], settings: RegistrySettings, *, gives_up: bool = False
) -> "Registry | None":
    """None if no file needs one. Its libraries are an extra, and are slow to import."""
    needy = [file for file in files if file.registry_fields]
    if not needy:
        return None
    try:
        from tailrace_gateway.pipelines.formats.registry import Registry
    except ImportError as error:
        message = f"install tailrace[registry] for this format ({error})"
        raise needy[0].source.error(needy[0].registry_fields[0], message) from None
    return Registry(settings, gives_up=gives_up)


def find_model(file: PipelineFile, models: Sequence[Model]) -> Model:
    name = file.spec.request.model
    for model in models:
        if name in model.names or (name is None and len(models) == 1):
            return model
    known = ", ".join(each for model in models for each in model.names)
    message = f"must be one of: {known}. An adapter's name goes in request.adapter"
    raise file.source.error(("request", "model"), message)


class Transform:
    """Its steps raise RequestError for a fault of the record, and wait out any other failure."""

    def __init__(self, file: PipelineFile, frontend: Frontend, registry: "Registry | None") -> None:
        self._file = file
        self._spec = file.spec
        self._frontend = frontend
        self._registry = registry
        self._model = find_model(file, frontend.catalog.models)
        self._adapter = file.spec.request.adapter or ""
        self._model_name = self._adapter or file.spec.request.model or self._model.names[0]
        self._encode: Callable[[Any], bytes] = plain.dump_json
        if file.spec.output.format == "text":
            self._encode = plain.dump_text

    @property
    def waits_for(self) -> str | None:
        if not self._has_engine():
            return f"an engine that has {self._model_name}"
        return self._registry.problem if self._registry and self._file.registry_fields else None

    async def prepare(self) -> None:
        """Raise StartupError if the registry's schema or the model refuses what the file asks.

        Such a fault would otherwise make a dead letter of every record.
        """
        with self._file.blaming_lines():
            if ("output", "format") in self._file.registry_fields:
                await self._fetch_output_schema()
            try:
                await self._until_answered(self._check_sample)
            except RequestError as error:
                raise self._blame(error) from None

    async def read(self, record: Record) -> Variables | None:
        """What the templates see of a record. None if the filter skips it."""
        if record.value is None:
            raise RequestError("the record has neither a key nor a value")
        check_body_size(len(record.value), self._frontend.limits)
        variables = {
            "value": await self._decode(record, "value", self._spec.input.format),
            "key": await self._decode(record, "key", self._spec.input.key_format),
            "headers": {
                name: None if value is None else value.decode(errors="replace")
                for name, value in record.headers
            },
        }
        if self._file.filter and not self._file.filter.value(variables):
            return None
        self._file.shape.kept(variables["value"])  # If it fails, the model need not be asked.
        return variables

    def request(self, variables: Variables) -> Json:
        return self._complete(self._file.request.render(variables, self._model.tokenizer.markers))

    async def answer(self, record: Record, variables: Variables, body: Json) -> Any:
        """Ask the model, and return the output record's value."""
        request = self._file.request
        digest = hashlib.sha256(f"{self._file.name}:{source_of(record)}".encode()).digest()
        identity = LineIdentity(digest=digest)
        line = {"url": request.kind.url, "body": body}
        caller = caller_of(record, tenant=self._file.tenant)
        response = await self._until_answered(
            lambda: run_line(self._frontend, identity, line, caller)
        )
        response = plain.load_json(plain.dump_json(response))  # Parts of it are JSON already.
        is_json = self._file.shape.answer_schema is not None
        answer = request.answer(body, response, is_json=is_json)
        return self._file.shape.build({**variables, "answer": answer, "response": response})

    def encode(self, value: Any) -> bytes:
        with failing_as(f"the output cannot be encoded as {self._spec.output.format}"):
            return self._encode(value)

    async def _decode(self, record: Record, field: str, format_name: str) -> Any:
        raw: bytes | None = getattr(record, field)
        if raw is None:
            return None
        if (field, format_name) == ("key", "text"):
            return raw.decode(errors="replace")  # Most pipelines never look at their keys.
        with failing_as(f"the {field} cannot be decoded as {format_name}"):
            if format_name == "json":
                return plain.load_json(raw)
            if format_name == "text":
                return plain.load_text(raw)
            if format_name == "bytes":
                return raw
            assert self._registry
            return await self._registry.decode(format_name, record, field)

    def _complete(self, body: Json) -> Json:
        body["model"] = self._model_name
        schema = self._file.shape.answer_schema
        if schema is not None:
            # With free white space, a small model can write nothing else until max_tokens.
            body["structured_outputs"] = {"json": schema, "disable_any_whitespace": True}
        return body

    async def _until_answered(self, ask: Callable[[], Awaitable[T]]) -> T:
        pause = RETRY_SECONDS
        while True:
            if not self._has_engine():
                await asyncio.sleep(RETRY_SECONDS)
                continue
            try:
                return await ask()
            except RequestError as error:
                if error.status not in RETRYABLE_STATUSES:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_RETRY_SECONDS)

    def _has_engine(self) -> bool:
        return self._frontend.catalog.is_ready(self._model, self._adapter)

    async def _check_sample(self) -> None:
        template = self._file.request
        body = template.body_class.parse(self._complete(template.sample()))
        caller = Caller(transport="kafka", tenant=self._file.tenant, is_job=True)
        await self._frontend.check(await body.resolve(self._frontend, caller), caller)

    def _blame(self, error: RequestError) -> FieldError:
        if error.param == "model":
            return FieldError(("request", "type"), error.message)
        if error.param == "structured_outputs" and self._file.shape.answer_schema is not None:
            is_own = self._spec.request.schema_ is not None
            place = ("request", "schema") if is_own else ("output", "subject")
            return FieldError(place, error.message)
        return field_error(error)

    async def _fetch_output_schema(self) -> None:
        assert self._registry
        output = self._spec.output
        subject = output.subject or f"{output.topic}-value"
        try:
            schema = await self._registry.latest(output.format, subject, output.message)
        except SchemaError as error:
            raise FieldError(("output", "subject"), f"{subject}: {error}") from None
        self._file.shape.fit_to(schema.encoder)
        self._encode = schema.encode


@contextlib.contextmanager
def failing_as(cause: str) -> Iterator[None]:
    """Bad bytes can make a decoder raise anything, and its message may quote them."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        detail = " ".join(str(error)[:MAX_DETAIL_LENGTH].split()) or type(error).__name__
        raise RequestError(f"{cause}: {detail}", cause=cause) from error
