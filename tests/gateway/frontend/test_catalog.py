"""What a gateway makes of engines that differ."""

import random
from types import SimpleNamespace

import pytest

from tailrace_gateway.apis.openai.requests import ChatBody
from tailrace_gateway.frontend.call import Caller
from tailrace_gateway.frontend.catalog import load_model
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.errors import UnavailableError
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.v1 import events_pb2 as pb
from tests.support.checkpoints import VOCAB, find


@pytest.fixture(scope="module")
def open_call(tiny):
    """Opens a chat on a bus that has engines with these cards, and does nothing."""
    model = load_model(find(tiny), FrontendSettings())

    async def submit(key, requests, sink):
        return pb.Position()

    async def open_call(cards, text="the", **fields):
        engines = [pb.EngineStatus(card={"vocab_size": VOCAB} | card) for card in cards]
        bus = SimpleNamespace(
            engines=lambda key: engines, submit=submit, cancel=lambda *_: None, release=len
        )
        frontend = Frontend(bus, [model], FrontendSettings(), LifetimeSettings())
        body = ChatBody.parse({"messages": [{"role": "user", "content": text}]} | fields)
        return await frontend.open(body.source(), body, Caller())

    return open_call


@pytest.mark.parametrize(
    ("contexts", "words", "filled"),
    [([1000, 990], 1, 990), ([1000, 64], 1, 1000), ([1000, 500], 600, 1000)],
)
async def test_the_context_that_an_open_ended_answer_fills(open_call, contexts, words, filled):
    cards = [{"max_model_len": length} for length in contexts]
    with await open_call(cards, " the" * words) as stream:
        [request] = stream.call.requests
    assert len(request.prompt) + request.sampling.max_tokens == filled


async def test_a_call_with_one_engines_defaults_is_tied_to_its_weights(open_call):
    random.seed(0)
    cards = [
        {"max_model_len": 100, "fingerprint": name, "eos_token_ids": [eos]}
        for name, eos in (("base", 1), ("tuned", 2))
    ]
    seen = set()
    for _ in range(20):
        with await open_call(cards) as stream:
            [request] = stream.call.requests
        seen.add((request.fingerprint, *request.sampling.stop_token_ids))
    assert seen == {("base", 1), ("tuned", 2)}


async def test_a_stream_refuses_the_tokens_of_other_weights(open_call):
    with await open_call([{"max_model_len": 100}], n=2) as stream:
        for request, weights in zip(stream.call.requests, ["base", "tuned"], strict=True):
            event = pb.Event(request_id=request.id, tokens={"ids": [9]}, fingerprint=weights)
            stream.receive(event)
        assert [delta.index for delta in await anext(stream)] == [0]
        with pytest.raises(UnavailableError, match="other weights"):
            await anext(stream)
