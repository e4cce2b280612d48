"""The routes of the OpenAI API, and how its responses go on the wire."""

from tailrace_gateway.apis.base import JsonAPI
from tailrace_gateway.apis.encoding import Json, one_line
from tailrace_gateway.apis.openai.errors import error_body
from tailrace_gateway.apis.openai.requests import API_NAME, ChatBody, CompletionBody, EmbeddingBody
from tailrace_gateway.apis.openai.responses import make_writer


def encode_event(chunk: Json) -> bytes:
    return b"data: %b\n\n" % one_line(chunk)


OPENAI = JsonAPI(
    name=API_NAME,
    routes={
        "/v1/completions": CompletionBody,
        "/v1/chat/completions": ChatBody,
        "/v1/embeddings": EmbeddingBody,
    },
    make_writer=make_writer,
    error_body=error_body,
    encode_event=encode_event,
    end_of_stream=b"data: [DONE]\n\n",
)
