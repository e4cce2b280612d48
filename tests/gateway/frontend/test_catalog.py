"""What a gateway does when a model's engines differ."""

import random

import pytest

from tailrace_shared.errors import UnavailableError
from tailrace_shared.v1 import events_pb2 as pb
from tests.support.checkpoints import EOS
from tests.support.frontends import SilentBus, make_call, make_frontend, open_stream


def chat(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("contexts", "num_words", "filled"),
    [([1000, 990], 1, 990), ([1000, 64], 1, 1000), ([1000, 500], 600, 1000)],
)
async def test_an_answer_with_no_max_tokens_fills_the_usual_context_if_its_prompt_fits(
    model, contexts, num_words, filled
):
    cards = [{"max_model_len": length} for length in contexts]
    frontend = make_frontend(model, SilentBus(*cards))
    [request] = (await make_call(frontend, messages=chat(" the" * num_words))).requests
    assert len(request.prompt) + request.sampling.max_tokens == filled


async def test_a_call_with_one_engines_defaults_is_tied_to_its_weights(model):
    random.seed(0)
    bus = SilentBus(
        {"max_model_len": 100, "fingerprint": "base", "eos_token_ids": [1]},
        {"max_model_len": 100, "fingerprint": "tuned", "eos_token_ids": [2]},
    )
    frontend = make_frontend(model, bus)
    for _ in range(20):
        await make_call(frontend, messages=chat("the"))
    seen = {(request.fingerprint, *request.sampling.stop_token_ids) for request in bus.submitted}
    assert seen == {("base", EOS, 1), ("tuned", EOS, 2)}  # the tokenizer's EOS, and the engine's


async def test_a_stream_refuses_the_tokens_of_other_weights(model):
    with await open_stream(make_frontend(model), messages=chat("the"), n=2) as stream:
        for request, weights in zip(stream.call.requests, ["base", "tuned"], strict=True):
            event = pb.Event(request_id=request.id, tokens={"ids": [9]}, fingerprint=weights)
            stream.receive(event)
        assert [delta.index for delta in await anext(stream)] == [0]
        with pytest.raises(UnavailableError, match="other weights"):
            await anext(stream)
