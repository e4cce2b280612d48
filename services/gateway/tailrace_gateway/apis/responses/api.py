"""The route of the Responses API, and how its responses go on the wire."""

from tailrace_gateway.apis.base import JsonAPI
from tailrace_gateway.apis.encoding import encode_named_event
from tailrace_gateway.apis.openai.errors import error_body
from tailrace_gateway.apis.responses.requests import ResponsesBody
from tailrace_gateway.apis.responses.writer import API_NAME, ResponsesWriter

RESPONSES = JsonAPI(
    name=API_NAME,
    routes={"/v1/responses": ResponsesBody},
    make_writer=ResponsesWriter,
    error_body=error_body,
    encode_event=encode_named_event,
)
