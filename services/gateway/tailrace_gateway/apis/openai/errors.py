"""Errors in OpenAI's shape, which routes that belong to no API use too."""

from http import HTTPStatus

from tailrace_gateway.apis.encoding import Json
from tailrace_shared.errors import RequestError

ERROR_TYPES: dict[int, str] = {
    HTTPStatus.BAD_REQUEST: "BadRequestError",
    HTTPStatus.UNAUTHORIZED: "AuthenticationError",
    HTTPStatus.FORBIDDEN: "PermissionDeniedError",
    HTTPStatus.NOT_FOUND: "NotFoundError",
    HTTPStatus.GONE: "ExpiredError",
    HTTPStatus.SERVICE_UNAVAILABLE: "ServiceUnavailableError",
    HTTPStatus.GATEWAY_TIMEOUT: "TimeoutError",
}


def error_body(error: RequestError) -> Json:
    fallback = "BadRequestError" if error.status < 500 else "InternalServerError"
    return {
        "error": {
            "message": error.message,
            "type": ERROR_TYPES.get(error.status, fallback),
            "param": error.param,
            "code": error.status,
        }
    }
