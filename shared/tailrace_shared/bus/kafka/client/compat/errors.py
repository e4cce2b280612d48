"""Error codes that aiokafka lacks."""

from aiokafka import errors


class InvalidRecordError(errors.BrokerResponseError):  # type: ignore[misc]
    """aiokafka lacks this code, and would report it as an unknown error that may pass."""

    errno = 87
    message = "INVALID_RECORD"
    description = "The record failed the broker's validation."


errors.kafka_errors[InvalidRecordError.errno] = InvalidRecordError
