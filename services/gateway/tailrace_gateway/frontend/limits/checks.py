"""The limits that an operator sets on a request's shape."""

from http import HTTPStatus

from tailrace_gateway.frontend.input.options import Options
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.errors import RequestError
from tailrace_shared.settings import flag

COPIES = 4


def check_size(size: int, limits: LimitSettings) -> None:
    if size > limits.max_body_bytes:
        raise RequestError(
            f"the request must be at most {limits.max_body_bytes} bytes (--max-body-bytes)",
            status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        )


def check_copies(size: int, limits: LimitSettings) -> None:
    """Each choice carries its own copy of the prompt, the grammar and the biases."""
    if size > (most := COPIES * limits.max_body_bytes):
        raise RequestError(
            f"the request's choices must take at most {most} bytes together "
            f"({COPIES} times --max-body-bytes): send fewer at once",
            status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        )


def check_depth(value: object, limits: LimitSettings, param: str | None = None) -> None:
    """Checks how deep JSON nests, and how many objects and arrays it has."""
    level = [value]
    objects = 0
    for _ in range(limits.max_json_depth + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        objects += len(containers)
        check_objects(objects, limits, param)
        level = [
            x for each in containers for x in (each.values() if isinstance(each, dict) else each)
        ]
    raise RequestError(
        f"{param or 'the request'} must nest at most {limits.max_json_depth} deep "
        "(--max-json-depth)",
        param,
    )


def check_objects(count: int, limits: LimitSettings, param: str | None = None) -> None:
    if count > limits.max_json_objects:
        raise RequestError(
            f"{param or 'the request'} must have at most {limits.max_json_objects} objects and "
            "arrays (--max-json-objects)",
            param,
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        )


def check_response(size: int, limits: LimitSettings) -> None:
    if size > limits.max_response_bytes:
        raise RequestError(
            f"the answer must be at most {limits.max_response_bytes} bytes "
            f"(--max-response-bytes), and this one could take {size}: ask for fewer prompts, "
            "samples (n), tokens (max_tokens) or logprobs",
            status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        )


def check_counts(options: Options, prompts: int, limits: LimitSettings) -> None:
    for param, what, count, name in (
        ("n", "n", options.n, "max_n"),
        ("prompt", "prompts times n", prompts * options.n, "max_prompts"),
        ("stop", "the number of stop strings", len(options.stop), "max_stop_strings"),
        ("bad_words", "the number of bad_words", len(options.bad_words), "max_stop_strings"),
    ):
        if count > (most := getattr(limits, name)):
            raise RequestError(f"{what} must be at most {most} ({flag(name)}), not {count}", param)
