"""Loads pipeline files, and checks them against each other and against a deployment's topics."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from tailrace_gateway.pipelines.definition.output import OutputShape
from tailrace_gateway.pipelines.definition.request import RequestTemplate
from tailrace_gateway.pipelines.definition.source import FieldError, Source
from tailrace_gateway.pipelines.definition.spec import PLAIN_FORMATS
from tailrace_gateway.pipelines.definition.templates import RECORD_VARIABLES, Template, is_template
from tailrace_gateway.settings import PipelineSettings
from tailrace_shared.bus.kafka.names import TopicNames
from tailrace_shared.bus.kafka.settings import NAME_PART


class PipelineFile:
    """One file, with its templates compiled. Any fault in it raises StartupError."""

    def __init__(self, path: Path, names: TopicNames) -> None:
        self.source = Source(path)
        self.spec = self.source.spec()
        self.name = self.spec.name or path.stem
        self.tenant = f"pipeline-{self.name}"
        self.failures_topic: str | None = None
        if self.spec.failures.action == "dead-letter":
            self.failures_topic = self.spec.failures.topic or names.dead_letters
        with self.blaming_lines():
            if not NAME_PART.fullmatch(self.name):
                raise FieldError(("name",), f"{self.name!r} is not 1 to 80 letters, digits, - or _")
            if "filter" in self.spec.input.model_fields_set and not self.spec.input.filter:
                raise FieldError(("input", "filter"), "it is empty")
            self.filter = compile_filter(self.spec.input.filter)
            self.request = RequestTemplate(self.spec.request)
            self.shape = OutputShape(self.spec.output, self.request)
            self._check_topics(names)

    @property
    def written_topics(self) -> dict[str, str]:
        """By the section of the file that names each."""
        topics = {"output": self.spec.output.topic, "failures": self.failures_topic}
        return {section: topic for section, topic in topics.items() if topic}

    @property
    def registry_fields(self) -> list[tuple[str, str]]:
        """The places of the formats that need a Schema Registry."""
        formats = {
            ("input", "format"): self.spec.input.format,
            ("input", "key_format"): self.spec.input.key_format,
            ("output", "format"): self.spec.output.format,
        }
        return [place for place, name in formats.items() if name not in PLAIN_FORMATS]

    @contextlib.contextmanager
    def blaming_lines(self) -> Iterator[None]:
        """Turn a FieldError into a StartupError that names this file and the line."""
        try:
            yield
        except FieldError as error:
            raise self.source.error(error.place, str(error)) from None

    def _check_topics(self, names: TopicNames) -> None:
        spec = self.spec
        if spec.failures.topic and not self.failures_topic:
            raise FieldError(("failures", "topic"), "it does not apply to the action skip")
        if spec.output.keep and spec.input.format == "text":
            raise FieldError(("output", "keep"), "a text has no fields: use output.fields")
        if spec.output.topic in (self.failures_topic, names.dead_letters):
            raise FieldError(("output", "topic"), "it is a topic of dead letters")
        for section, topic in {"input": spec.input.topic, **self.written_topics}.items():
            if names.is_internal(topic):
                raise FieldError((section, "topic"), f"Tailrace or Kafka uses {topic}")


def compile_filter(source: str | None) -> Template | None:
    """The braces around the expression are optional."""
    if source is None:
        return None
    place = "input", "filter"
    braced = source if is_template(source) else f"{{{{ {source} }}}}"
    template = Template(braced, place, RECORD_VARIABLES)
    if not template.is_expression:
        raise FieldError(place, "must be one expression, such as value.status == 'open'")
    return template


def load_files(settings: PipelineSettings, names: TopicNames) -> list[PipelineFile]:
    files: list[PipelineFile] = []
    for path in settings.pipeline:
        file = PipelineFile(Path(path), names)
        with file.blaming_lines():
            if any(file.name == other.name for other in files):
                raise FieldError(("name",), f"another pipeline is named {file.name}")
            if file.registry_fields and not settings.registry.schema_registry_url:
                raise FieldError(file.registry_fields[0], "it needs --schema-registry-url")
            files.append(file)
            refuse_loop(file, files)
    return files


def refuse_loop(file: PipelineFile, files: Sequence[PipelineFile]) -> None:
    """A pipeline that read what it wrote, at once or through others, would never end."""
    own_input = file.spec.input.topic
    for section, topic in file.written_topics.items():
        reached = {topic}
        for _ in files:
            readers = [each for each in files if each.spec.input.topic in reached]
            reached.update(name for each in readers for name in each.written_topics.values())
        if own_input in reached:
            how = "is" if topic == own_input else "leads through other pipelines to"
            raise FieldError((section, "topic"), f"{topic} {how} the pipeline's own input")
