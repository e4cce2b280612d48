"""The route of the Messages API, and how its responses go on the wire."""

from tailrace_gateway.apis.anthropic.errors import error_body
from tailrace_gateway.apis.anthropic.requests import API_NAME, MessagesBody
from tailrace_gateway.apis.anthropic.writer import MessageWriter
from tailrace_gateway.apis.base import JsonAPI
from tailrace_gateway.apis.encoding import encode_named_event

ANTHROPIC = JsonAPI(
    name=API_NAME,
    routes={"/v1/messages": MessagesBody},
    make_writer=MessageWriter,
    error_body=error_body,
    encode_event=encode_named_event,
)
