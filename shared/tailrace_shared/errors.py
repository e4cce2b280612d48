"""The two kinds of failure that a user is meant to read."""

from http import HTTPStatus

MAX_CAUSE_LENGTH = 400


class StartupError(Exception):
    """Ends start-up. The message is one line that says what to do."""


class RequestError(Exception):
    """Fails one request. Each API translates `status` into its own protocol."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: int = HTTPStatus.BAD_REQUEST,
        *,
        cause: str | None = None,
    ) -> None:
        """Logs show the message, so one that may quote a prompt needs a `cause` that does not."""
        super().__init__(message)
        self.message = message
        self.param = param  # the request's field that is at fault
        self.status = int(status)
        self.cause = (cause or message)[:MAX_CAUSE_LENGTH]
        self.is_logged = False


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
