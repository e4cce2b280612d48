"""The two kinds of failure that a user is meant to read."""

from http import HTTPStatus


class StartupError(Exception):
    """Ends start-up. The message is one line that says what to do."""


class RequestError(Exception):
    """Fails one request. Each API translates `status` into its own protocol."""

    def __init__(
        self, message: str, param: str | None = None, status: int = HTTPStatus.BAD_REQUEST
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param  # the request's field that is at fault
        self.status = int(status)


class UnavailableError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(message, status=HTTPStatus.SERVICE_UNAVAILABLE)


class TooLargeError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(message, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


class ExpiredStreamError(RequestError):
    def __init__(self) -> None:
        super().__init__("the stream has expired", status=HTTPStatus.GONE)


class UnknownStreamError(RequestError):
    def __init__(self) -> None:
        super().__init__("no stream has this id", status=HTTPStatus.NOT_FOUND)


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def internal_error() -> RequestError:
    return RequestError("internal error; see the server's log", status=500)
