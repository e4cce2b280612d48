"""The limit on how large an answer one call may ask for."""

import pytest

from tailrace_shared.errors import TooLargeError
from tests.support.frontends import make_call, make_frontend

HELLO = [{"role": "user", "content": "to the sea"}]


@pytest.fixture
def frontend(model):
    return make_frontend(model)


def refused():
    return pytest.raises(TooLargeError, match="--max-response-bytes")


@pytest.mark.parametrize("transport", ["http", "grpc", "kafka", "local"])
@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [5] * 8000, "prompt_logprobs": 20},
        {"prompt": [5] * 8000, "prompt_logprobs": 20, "stream": True},
        {"prompt": [5] * 8000, "logprobs": 20, "echo": True},
        {"prompt": "a", "logprobs": 20, "max_tokens": 8000, "min_tokens": 8000},
        {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "ignore_eos": True},
    ],
    ids=lambda fields: "-".join(fields),
)
async def test_a_call_that_is_sure_to_make_gigabytes_is_refused(frontend, transport, fields):
    with refused():
        await make_call(frontend, transport, n=128, **fields)
    smaller = await make_call(frontend, transport, n=8, **fields)
    assert len(smaller.requests) == 8


@pytest.mark.parametrize("option", ["echo", "return_token_ids"])
async def test_a_prompt_that_each_choice_repeats_counts_for_each(model, option):
    frontend = make_frontend(model, max_response_bytes=1 << 20)
    fields = {"prompt": " the" * 8000, "n": 128}
    await make_call(frontend, **fields)
    with refused():
        await make_call(frontend, **fields, **{option: True})


async def test_max_tokens_counts_only_where_a_server_would_hold_the_whole_answer(frontend):
    fields = {"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": 8000}
    for transport, stream in ("http", False), ("grpc", False), ("kafka", True):
        with refused():
            await make_call(frontend, transport, stream=stream, **fields)
    for transport, stream in ("http", True), ("grpc", True), ("local", False):
        call = await make_call(frontend, transport, stream=stream, **fields)
        assert call.requests[-1].sampling.max_tokens == 8000


async def test_a_max_tokens_that_was_not_given_is_lowered_to_fit(frontend):
    async def resolved_max_tokens(transport, **fields):
        call = await make_call(frontend, transport, messages=HELLO, n=128, **fields)
        [max_tokens] = {request.sampling.max_tokens for request in call.requests}
        return max_tokens

    logprobs = {"logprobs": True, "top_logprobs": 20}
    lowered = await resolved_max_tokens("http", **logprobs)
    rest_of_context = await resolved_max_tokens("http")
    assert 1000 < lowered < rest_of_context
    assert await resolved_max_tokens("local", **logprobs) == rest_of_context
    assert await resolved_max_tokens("http", **logprobs, max_tokens=lowered) == lowered
    with refused():
        await resolved_max_tokens("http", **logprobs, max_tokens=lowered + 1)
