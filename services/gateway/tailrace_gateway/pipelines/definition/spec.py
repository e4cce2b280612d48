"""The fields of a pipeline file. docs/pipelines.md describes them."""

from datetime import date
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, PlainValidator

from tailrace_gateway.frontend.input.body import one_of
from tailrace_gateway.pipelines.formats.plain import read_instant
from tailrace_shared.bus.kafka.names import LEGAL_TOPIC
from tailrace_shared.bus.kafka.queue.start import Start

FormatName = Literal["json", "text", "avro", "protobuf", "json-schema"]
PLAIN_FORMATS = "json", "text", "bytes"


def check_topic(name: str) -> str:
    if not LEGAL_TOPIC.fullmatch(name):
        raise ValueError("a topic's name has 1 to 249 letters, digits, dots, - or _")
    return name


def read_start(start: Any) -> Any:
    if start in ("earliest", "latest"):
        return start
    try:
        return read_instant(start.isoformat() if isinstance(start, date) else start)
    except (TypeError, ValueError):
        raise ValueError("must be earliest, latest or a time such as 2026-03-01T09:00Z") from None


Topic = Annotated[str, AfterValidator(check_topic)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class InputSpec(Section):
    topic: Topic
    format: Literal[FormatName, "bytes"] = "json"
    key_format: FormatName = "text"
    start: Annotated[Start, PlainValidator(read_start)] = "earliest"
    filter: str | None = None


class RequestSpec(Section):
    type: Literal["chat", "completion", "embedding", "rerank"]
    model: str | None = None
    adapter: str | None = None
    body: dict[str, JsonValue]
    schema_: dict[str, JsonValue] | None = Field(default=None, alias="schema")

    @property
    def generates(self) -> bool:
        return self.type in ("chat", "completion")


class OutputSpec(Section):
    topic: Topic
    format: FormatName = "json"
    subject: str | None = None
    message: str | None = None
    keep: Annotated[Literal["all"] | list[str], one_of("all, or a list of names")] = []
    answer: Annotated[Literal[False] | str | None, one_of("a field's name, or false")] = None
    fields: dict[str, JsonValue] = {}
    ordered: bool = False


class FailuresSpec(Section):
    action: Literal["dead-letter", "skip"] = "dead-letter"
    topic: Topic | None = None


class PipelineSpec(Section):
    version: Literal[1] = 1
    name: str | None = None
    input: InputSpec
    request: RequestSpec
    output: OutputSpec
    failures: FailuresSpec = FailuresSpec()
