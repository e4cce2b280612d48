"""Checks one request against the operator's limits. Each error names the flag that sets it."""

from http import HTTPStatus

from tailrace_gateway.frontend.request import FrontendRequest
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.errors import RequestError, TooLargeError
from tailrace_shared.settings import flag

MAX_BODY_EXPANSION = 4


def check_body_size(size: int, limits: LimitSettings) -> None:
    if size > limits.max_body_bytes:
        raise TooLargeError(
            f"the request must be at most {limits.max_body_bytes} bytes (--max-body-bytes)"
        )


def check_requests_size(size: int, limits: LimitSettings) -> None:
    """A small body can grow large, since each choice copies the prompt, grammar and biases."""
    limit = MAX_BODY_EXPANSION * limits.max_body_bytes
    if size > limit:
        raise TooLargeError(
            f"the request's choices must take at most {limit} bytes together "
            f"({MAX_BODY_EXPANSION} times --max-body-bytes): send fewer at once"
        )


def check_response_size(size: int, limits: LimitSettings) -> None:
    if size > limits.max_response_bytes:
        raise TooLargeError(
            f"the answer must be at most {limits.max_response_bytes} bytes "
            f"(--max-response-bytes), and this one could take {size}: ask for fewer prompts, "
            "samples (n), tokens (max_tokens) or logprobs"
        )


def check_text_size(size: int, limits: LimitSettings, param: str) -> None:
    if size > limits.max_tokenize_bytes:
        raise RequestError(
            f"the text of {param} must be at most {limits.max_tokenize_bytes} bytes "
            f"(--max-tokenize-bytes), not {size}",
            param,
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        )


def check_json_shape(value: object, limits: LimitSettings, param: str | None = None) -> None:
    """Check how deep parsed JSON nests, and how many objects and arrays it has."""
    level = [value]
    num_objects = 0
    for _ in range(limits.max_json_depth + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        num_objects += len(containers)
        check_num_objects(num_objects, limits, param)
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    raise RequestError(
        f"{param or 'the request'} must nest at most {limits.max_json_depth} deep "
        "(--max-json-depth)",
        param,
    )


def check_num_objects(count: int, limits: LimitSettings, param: str | None = None) -> None:
    if count > limits.max_json_objects:
        raise RequestError(
            f"{param or 'the request'} must have at most {limits.max_json_objects} objects and "
            "arrays (--max-json-objects)",
            param,
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        )


def check_counts(request: FrontendRequest, limits: LimitSettings) -> None:
    """Check how many samples, prompts, stop strings and bad words a request has."""

    def check(count: int, *, setting: str, param: str, subject: str) -> None:
        limit = getattr(limits, setting)
        if count > limit:
            raise RequestError(
                f"{subject} must be at most {limit} ({flag(setting)}), not {count}", param
            )

    options = request.options
    num_sequences = request.num_prompts * options.n
    check(options.n, setting="max_n", param="n", subject="n")
    check(num_sequences, setting="max_prompts", param="prompt", subject="prompts times n")
    for param in "logprobs", "prompt_logprobs":
        check(getattr(options, param) or 0, setting="max_logprobs", param=param, subject=param)
    check(
        len(options.stop),
        setting="max_stop_strings",
        param="stop",
        subject="the number of stop strings",
    )
    check(
        len(options.bad_words),
        setting="max_stop_strings",
        param="bad_words",
        subject="the number of bad_words",
    )
