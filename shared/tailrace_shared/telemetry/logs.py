"""Logs go to stderr: readable on a terminal, JSON elsewhere."""

import logging
import sys

import structlog

from tailrace_shared.errors import RequestError

log = structlog.get_logger()


def log_request(
    status: int, error: RequestError | None, *, is_routine: bool = False, **facts: object
) -> None:
    """Log the one line that a request gets. Facts that are None are left out."""
    if error:
        error.is_logged = True
        facts["cause"] = error.cause
    level = logging.DEBUG if is_routine else logging.INFO
    if status >= 500 and not is_routine:
        level = logging.WARNING
    known = {name: value for name, value in facts.items() if value is not None}
    log.log(level, "request ended", status=int(status), **known)


def set_log_level(name: str) -> None:
    level = logging.getLevelNamesMapping()[name.upper()]
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(level))
    # Libraries log their every step below the level of warnings, some with the data that they send.
    logging.root.setLevel(max(level, logging.WARNING))


def configure_logging() -> None:
    common: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
    ]
    # Both renderers quote values, so that users' text cannot forge a line.
    renderer = (
        structlog.dev.ConsoleRenderer(
            repr_native_str=True, exception_formatter=structlog.dev.plain_traceback
        )
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    structlog.configure(
        processors=[*common, renderer],
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=common)
    )
    logging.basicConfig(handlers=[handler], force=True)
    set_log_level("info")
