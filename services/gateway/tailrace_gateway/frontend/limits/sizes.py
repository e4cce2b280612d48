"""Estimates, in bytes, of what a call sends and makes. Limits are checked against these."""

from collections.abc import Sequence

import orjson

from tailrace_gateway.frontend.call import Call, ResponseOptions
from tailrace_gateway.frontend.output.delta import Delta, text_of
from tailrace_shared.v1.events_pb2 import Image, SamplingParams

# Sizes as JSON in a response.
TOKEN_BYTES = 8
LOGPROB_BYTES = 80
FLOAT_BYTES = 20

# Sizes in this process's memory.
BODY_COPIES = 4  # the body, its strings, and the prompt that is made of them
VALUE_BYTES = 40
OBJECT_BYTES = 400
SCORE_BYTES = 300
DELTA_BYTES = 500
PROTO_TOKEN_BYTES = 4


def parsed_size(length: int, *, num_values: int = 0, num_objects: int = 0) -> int:
    """The memory that a request of `length` bytes takes once it is parsed."""
    return BODY_COPIES * length + VALUE_BYTES * num_values + OBJECT_BYTES * num_objects


def parsed_json_size(text: bytes | bytearray) -> int:
    """Brackets and commas inside strings count too, since some strings are JSON that we parse."""
    num_objects = text.count(b"{") + text.count(b"[")
    return parsed_size(len(text), num_values=text.count(b","), num_objects=num_objects)


def requests_size(
    prompts: Sequence[Sequence[int]], sampling: SamplingParams, n: int, images: Sequence[Image] = ()
) -> int:
    """The size of a call's requests. Each has its own copy of its prompt, images and options."""
    prompts_size = PROTO_TOKEN_BYTES * sum(map(len, prompts))
    prompts_size += sum(len(image.data) for image in images)
    return n * (prompts_size + sampling.ByteSize() * len(prompts))


def generated_token_size(sampling: SamplingParams) -> int:
    """What each generated token adds to a response."""
    if not sampling.HasField("logprobs"):
        return TOKEN_BYTES
    return TOKEN_BYTES + LOGPROB_BYTES * (sampling.logprobs + 1)


def repeated_prompts_size(
    prompts: Sequence[Sequence[int]], sampling: SamplingParams, options: ResponseOptions, n: int
) -> int:
    """What the prompts add to a response: every choice repeats its prompt's scores, ids or text."""
    logprobs_size = LOGPROB_BYTES * (sampling.prompt_logprobs + 1)
    token_size = TOKEN_BYTES if options.with_token_ids else 0
    if options.with_prompt_logprobs:
        token_size += logprobs_size
    if options.echoes and options.with_logprobs:
        token_size += logprobs_size
    echoes_size = sum(len(orjson.dumps(echo)) for echo in options.echoes)
    return n * (token_size * sum(map(len, prompts)) + echoes_size)


def open_call_size(call: Call) -> int:
    """The memory that a call needs before it generates anything."""
    first = call.requests[0]
    return (
        VALUE_BYTES * call.num_prompt_tokens
        + requests_size(call.prompts, first.sampling, call.n, first.images)
        + len(first.context)
        + repeated_prompts_size(call.prompts, first.sampling, call.response_options, call.n)
    )


def delta_size(delta: Delta) -> int:
    """The memory that a delta needs until it is sent. Prompt scores count with the call."""
    size = VALUE_BYTES * len(delta.token_ids) + FLOAT_BYTES * len(delta.embedding)
    for part in delta.parts:
        size += len(text_of(part))
    if delta.scores:
        num_logprobs = len(delta.scores[0].top_ids) + 1
        size += len(delta.scores) * (SCORE_BYTES + LOGPROB_BYTES * num_logprobs)
    return size
