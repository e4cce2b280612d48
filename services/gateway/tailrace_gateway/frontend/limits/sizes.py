"""Estimates, in bytes, of what a call sends and makes. Limits are checked against these."""

from collections.abc import Sequence

import orjson

from tailrace_gateway.frontend.call import Call, ResponseOptions
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_shared.v1.events_pb2 import SamplingParams

# As JSON in a response.
TOKEN_BYTES = 8
LOGPROB_BYTES = 80
FLOAT_BYTES = 20

# As Python objects.
BODY_COPIES = 4  # the body, its strings, and the prompt that is made of them
VALUE_BYTES = 40
OBJECT_BYTES = 400
SCORE_BYTES = 300
DELTA_BYTES = 500


def parsed_size(length: int, values: int = 0, objects: int = 0) -> int:
    """The memory that a request of `length` bytes takes once it is parsed."""
    return BODY_COPIES * length + VALUE_BYTES * values + OBJECT_BYTES * objects


def parsed_json_size(text: bytes | bytearray) -> int:
    """Brackets and commas inside strings count too, since some strings are parsed in turn."""
    return parsed_size(len(text), text.count(b","), text.count(b"{") + text.count(b"["))


def generated_token_size(sampling: SamplingParams) -> int:
    """What each generated token adds to a response."""
    if not sampling.HasField("logprobs"):
        return TOKEN_BYTES
    return TOKEN_BYTES + LOGPROB_BYTES * (sampling.logprobs + 1)


def repeated_prompts_size(
    prompts: Sequence[Sequence[int]], sampling: SamplingParams, shown: ResponseOptions
) -> int:
    """What one sample of each prompt says of that prompt: its scores, its ids and its echo."""
    per_token = TOKEN_BYTES if shown.with_token_ids else 0
    if shown.with_prompt_logprobs:
        per_token += LOGPROB_BYTES * (sampling.prompt_logprobs + 1)
    if shown.echoes and shown.with_logprobs:
        per_token += LOGPROB_BYTES * (sampling.prompt_logprobs + 1)
    echoes = sum(len(orjson.dumps(echo)) for echo in shown.echoes)
    return per_token * sum(map(len, prompts)) + echoes


def open_call_size(call: Call) -> int:
    """The memory that a call needs before it generates anything."""
    first = call.requests[0]
    prompts = (VALUE_BYTES + 4 * call.n) * sum(map(len, call.prompts))
    options = first.sampling.ByteSize() * len(call.requests)
    repeated = call.n * repeated_prompts_size(call.prompts, first.sampling, call.presentation)
    return prompts + options + len(first.context) + repeated


def delta_size(delta: Delta) -> int:
    """The memory that a delta needs until it is sent. Prompt scores count with the call."""
    size = VALUE_BYTES * len(delta.token_ids) + len(delta.text) + len(delta.reasoning)
    if delta.scores:
        logprobs = len(delta.scores[0].top_ids) + 1
        size += len(delta.scores) * (SCORE_BYTES + LOGPROB_BYTES * logprobs)
    return size + FLOAT_BYTES * len(delta.embedding)
