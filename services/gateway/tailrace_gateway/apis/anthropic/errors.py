"""Errors in Anthropic's shape."""

from http import HTTPStatus

from tailrace_gateway.apis.encoding import Json
from tailrace_shared.errors import RequestError

ERROR_TYPES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
    HTTPStatus.GATEWAY_TIMEOUT: "timeout_error",
}


def error_body(error: RequestError) -> Json:
    message = error.message
    if message.endswith("(context_length_exceeded)"):
        message = f"prompt is too long: {message}"  # On these words, agents compact their history.
    fallback = "invalid_request_error" if error.status < 500 else "api_error"
    fields: Json = {"type": ERROR_TYPES.get(error.status, fallback), "message": message}
    if error.param == "thread":
        # On this code, the SDK's tool runner sends the whole conversation instead.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}
