"""Makes a request of a record, and takes the answer from its response."""

from typing import Any, NamedTuple

import orjson
from PIL import Image

from tailrace_gateway.apis.base import RequestBody
from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.apis.registry import APIS
from tailrace_gateway.frontend.templates.markers import Markers
from tailrace_gateway.pipelines.definition.source import FieldError, Place
from tailrace_gateway.pipelines.definition.spec import RequestSpec
from tailrace_gateway.pipelines.definition.templates import (
    RECORD_VARIABLES,
    Template,
    Variables,
    compile_strings,
    fill,
    is_template,
)
from tailrace_shared.errors import RequestError
from tailrace_shared.images.pixels import to_png

BODY = "request", "body"
SAMPLE_TEXT = "a"
SAMPLE_IMAGE_SIZE = 64, 64
# Fields of the API that a pipeline file may not have, with the reason.
REFUSED_FIELDS = {
    "model": "name it in request.model",
    "n": "a record has one answer",
    "request_id": "each record has an id of its own",
    "resumable": "a record is run again by itself",
    "response_format": "give the schema as request.schema",
    "stream": "a record has one answer",
    "stream_options": "a record has one answer",
}
# Braces in these have meanings of their own.
LITERAL_FIELDS = "bad_words", "stop", "structured_outputs", "tools"


class Kind(NamedTuple):
    url: str
    text_fields: tuple[str, ...]  # the fields of the body that a record's text may fill
    answer_field: str  # the default name of the answer in an output record


KINDS = {
    "chat": Kind("/v1/chat/completions", ("messages",), "answer"),
    "completion": Kind("/v1/completions", ("prompt",), "answer"),
    "embedding": Kind("/v1/embeddings", ("input",), "embedding"),
    "rerank": Kind("/v1/rerank", ("query", "documents"), "results"),
}


class ImageTemplate(Template):
    """The `url` of an image part, which a record fills with a URL or with a file's bytes."""

    def image(self, variables: Variables) -> str | bytes:
        image = self.value(variables)
        if not isinstance(image, str | bytes):
            raise RequestError(f"{self._field} must give an image's URL or the bytes of its file")
        return image


class RequestTemplate:
    """The file fixes a request's shape. A record only fills in its texts and images."""

    def __init__(self, spec: RequestSpec) -> None:
        self.spec = spec
        self.kind = KINDS[spec.type]
        self.body_class = APIS.routes[self.kind.url].body
        self._body = {name: self._compile(name, value) for name, value in spec.body.items()}
        if spec.schema_ is not None and not spec.generates:
            raise FieldError(("request", "schema"), "only a chat or a completion has one")
        if spec.schema_ is not None and "structured_outputs" in spec.body:
            raise FieldError(("request", "schema"), "give this or structured_outputs, not both")
        try:
            self.body_class.parse(self.sample())
        except RequestError as error:
            raise field_error(error) from None

    def sample(self) -> Json:
        """The body with a stand-in for each template, for checking all else in it."""
        return dict(fill(self._body, sample_of))

    def render(self, variables: Variables, markers: Markers) -> Json:
        def render_text(template: Template) -> str | bytes:
            if isinstance(template, ImageTemplate):
                return template.image(variables)
            return template.prompt(variables, markers)

        body = {}
        for name, value in self._body.items():
            is_expression = isinstance(value, Template) and value.is_expression
            if name in ("documents", "input") and is_expression:
                texts = value.value(variables)
                if isinstance(texts, list):
                    body[name] = [markers.disarm(text) for text in only_texts(name, texts)]
                    continue
            body[name] = fill(value, render_text)
        return body

    def answer(self, body: Json, response: Json, *, is_json: bool) -> Any:
        if self.spec.type == "rerank":
            return response["results"]
        if self.spec.type == "embedding":
            vectors = [each["embedding"] for each in response["data"]]
            return vectors if isinstance(body["input"], list) else vectors[0]
        [choice] = response["choices"]
        text = choice["text"] if self.spec.type == "completion" else choice["message"]["content"]
        if not is_json:
            return text or ""
        if choice["finish_reason"] == "length":
            raise RequestError("the answer was cut off before its JSON ended: raise max_tokens")
        try:
            return orjson.loads(text or "")
        except orjson.JSONDecodeError as error:
            raise RequestError(f"the answer is not valid JSON: {error}") from None

    def _compile(self, name: str, value: Any) -> Any:
        place = (*BODY, name)
        if name in REFUSED_FIELDS:
            raise FieldError(place, REFUSED_FIELDS[name])
        if name not in field_names(self.body_class):
            raise FieldError(place, f"a request of the type {self.spec.type} has no such field")
        if name == "prompt" and not isinstance(value, str):
            raise FieldError(place, "must be one text")
        if name == "messages" and isinstance(value, list):
            return [compile_message(each, (*place, index)) for index, each in enumerate(value)]
        if name in self.kind.text_fields:
            return compile_strings(value, place, RECORD_VARIABLES)
        if name not in LITERAL_FIELDS:
            refuse_template(value, place)
        return value


def sample_of(template: Template) -> str | bytes:
    if isinstance(template, ImageTemplate):
        return to_png(Image.new("RGB", SAMPLE_IMAGE_SIZE))
    return SAMPLE_TEXT


def compile_message(message: Any, place: Place) -> Any:
    if not isinstance(message, dict):
        return message  # The API's parser refuses it.
    compiled = dict(message)
    for name, value in message.items():
        if name == "content" and isinstance(value, str):
            compiled[name] = Template(value, (*place, name), RECORD_VARIABLES)
        elif name == "content" and isinstance(value, list):
            compiled[name] = compile_parts(value, (*place, name))
        else:
            refuse_template(value, (*place, name))
    return compiled


def compile_parts(data: Any, place: Place) -> Any:
    """A record may fill in a part's text or its image."""
    if isinstance(data, list):
        return [compile_parts(each, (*place, index)) for index, each in enumerate(data)]
    if isinstance(data, dict):
        return {name: compile_parts(each, (*place, name)) for name, each in data.items()}
    if isinstance(data, str) and place[-1] == "text":
        return Template(data, place, RECORD_VARIABLES)
    if isinstance(data, str) and place[-1] in ("image_url", "url"):
        return ImageTemplate(data, place, RECORD_VARIABLES)
    refuse_template(data, place)
    return data


def refuse_template(data: Any, place: Place) -> None:
    if isinstance(data, str) and is_template(data):
        raise FieldError(
            place, "only a message's content, prompt, input, query and documents are templates"
        )
    if isinstance(data, dict | list):
        for step, member in data.items() if isinstance(data, dict) else enumerate(data):
            refuse_template(member, (*place, step))


def field_names(body_class: type[RequestBody]) -> set[str]:
    names = {field.alias or name for name, field in body_class.model_fields.items()}
    return names | body_class.unsupported.keys()


def only_texts(name: str, texts: list[Any]) -> list[str]:
    """The API would take numbers for token ids."""
    if not all(isinstance(text, str) for text in texts):
        raise RequestError(f"request.body.{name} must give a text, or a list of texts")
    return texts


def field_error(error: RequestError) -> FieldError:
    """Point an API's refusal at the field of the file that caused it."""
    place = (*BODY, error.param) if error.param else BODY
    return FieldError(place, error.message.removeprefix(f"{error.param}: "))
