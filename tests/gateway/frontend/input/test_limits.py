"""What a call may make, what tokenizing may take, and the memory that calls share."""

import asyncio
import random
import threading
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from tailrace_gateway.apis.openai.requests import ChatBody, CompletionBody, DetokenizeBody
from tailrace_gateway.frontend.call import Caller
from tailrace_gateway.frontend.catalog import load_model
from tailrace_gateway.frontend.input import long_texts
from tailrace_gateway.frontend.input.prepare import Preparation
from tailrace_gateway.frontend.limits.budget import MemoryBudget
from tailrace_gateway.frontend.stream import Stream
from tailrace_gateway.settings import FrontendSettings, LimitSettings
from tailrace_shared.errors import RequestError
from tailrace_shared.v1 import events_pb2 as pb
from tests.support.checkpoints import VOCAB, find

MIB = 1 << 20
DOORS = "http", "grpc", "kafka", "local"
HELLO = [{"role": "user", "content": "to the sea"}]
TEXT = "the mill race carries the water, é "


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(find(tiny), FrontendSettings())


@pytest.fixture
def prepare(model):
    async def prepare(door="http", context=8192, limits=None, **fields):
        body = (ChatBody if "messages" in fields else CompletionBody).parse(fields)
        card = pb.ModelCard(max_model_len=context, vocab_size=VOCAB)
        preparation = Preparation(model, "", card, body.source(), body, Caller(door))
        return await preparation.call(limits or LimitSettings(), random.Random(0), 60)

    return prepare


@pytest.fixture
def tokenized(model, monkeypatch):
    """The number of characters in each call of the tokenizer."""
    lengths = []
    encode = model.tokenizer.encode

    def spy(texts, **options):
        lengths.append(sum(map(len, texts)))
        return encode(texts, **options)

    monkeypatch.setattr(model.tokenizer, "encode", spy)
    return lengths


async def refusal(work):
    with pytest.raises(RequestError) as caught:
        await work
    return caught.value


@pytest.mark.parametrize("door", DOORS)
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
async def test_no_door_takes_a_call_that_is_sure_to_make_gigabytes(prepare, door, fields):
    error = await refusal(prepare(door, n=128, **fields))
    assert (error.status, "--max-response-bytes" in error.message) == (413, True)
    assert len((await prepare(door, n=8, **fields)).requests) == 8


@pytest.mark.parametrize("option", ["echo", "return_token_ids"])
async def test_each_sample_repeats_its_prompt(prepare, option):
    fields = {"prompt": " the" * 8000, "n": 128, "limits": LimitSettings(max_response_bytes=MIB)}
    await prepare(**fields)
    assert (await refusal(prepare(**fields, **{option: True}))).status == 413


async def test_tokens_that_may_never_be_held_count_only_where_they_would_be(prepare):
    fields = {"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": 8000}
    for door, stream in ("http", False), ("grpc", False), ("kafka", True):
        assert (await refusal(prepare(door, stream=stream, **fields))).status == 413
    for door, stream in ("http", True), ("grpc", True), ("local", False):
        call = await prepare(door, stream=stream, **fields)
        assert call.requests[-1].sampling.max_tokens == 8000


async def test_a_max_tokens_that_was_not_given_is_lowered_to_fit(prepare):
    async def max_tokens(door, **fields):
        call = await prepare(door, messages=HELLO, **fields)
        [only] = {request.sampling.max_tokens for request in call.requests}
        return only

    scored = {"n": 128, "logprobs": True, "top_logprobs": 20}
    lowered = await max_tokens("http", **scored)
    assert 1000 < lowered < await max_tokens("http", n=128) == await max_tokens("local", **scored)
    await max_tokens("http", **scored, max_tokens=lowered)
    await refusal(max_tokens("http", **scored, max_tokens=lowered + 1))


@pytest.mark.parametrize("prompt", [TEXT * 60_000, [TEXT * 6000] * 10], ids=["one", "many"])
async def test_prompts_that_are_far_too_long_are_refused_unread(prepare, tokenized, prompt):
    error = await refusal(prepare(prompt=prompt, context=20_000))
    assert (error.status, "maximum context length" in error.message) == (400, True)
    assert sum(tokenized) <= 2 * long_texts.SHORT_BYTES


async def test_a_long_text_that_just_fits_is_not_refused(prepare, model, monkeypatch):
    monkeypatch.setattr("tailrace_gateway.frontend.input.prompts.USUAL_CHARACTERS_A_TOKEN", 1)
    text = TEXT * 6000
    [ids] = await model.tokenizer.encode([text], add_special_tokens=True)
    call = await prepare(prompt=["a", text, text[:9]], context=len(ids) + 1, max_tokens=1)
    assert (len(call.prompts), call.prompts[1]) == (3, ids)


async def test_truncation_tokenizes_only_the_end_and_never_keeps_too_little(
    prepare, model, tokenized
):
    fields = {"prompt": TEXT * 1000, "limits": LimitSettings(max_tokenize_bytes=2000)}
    call = await prepare(**fields, truncate_prompt_tokens=100)
    assert sum(tokenized) <= 2000
    [ids] = await model.tokenizer.encode([fields["prompt"]], add_special_tokens=True)
    assert call.prompts == [ids[-100:]]
    error = await refusal(prepare(**fields, truncate_prompt_tokens=5000))
    assert (error.status, "--max-tokenize-bytes" in error.message) == (413, True)


async def test_long_texts_take_turns_even_if_their_callers_leave_and_short_ones_do_not_wait():
    turns = long_texts.Turns()
    finish = threading.Event()
    started = []

    def work():
        started.append(None)
        return asyncio.to_thread(finish.wait, 20)

    tasks = [asyncio.create_task(turns.run(work, MIB, 2 * MIB)) for _ in range(5)]
    await asyncio.sleep(0)
    tasks.pop(0).cancel()
    assert await turns.run(lambda: asyncio.sleep(0.05, "short"), 100, 2 * MIB) == "short"
    assert len(started) == 2
    finish.set()
    assert await asyncio.gather(*tasks) == [True] * 4


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        (DetokenizeBody, {"tokens": [""] * 99}),
        (ChatBody, {"messages": [1] * 99}),
        (ChatBody, {"messages": [{"role": "user", "tool_calls": [1] * 99}]}),
        (CompletionBody, {"prompt": "a", "logit_bias": dict.fromkeys(range(99), "x")}),
    ],
)
def test_a_list_of_bad_items_makes_one_error(body, fields):
    with pytest.raises(ValidationError) as caught:
        body.model_validate(fields)
    assert caught.value.error_count() == 1


def test_a_tenant_gets_half_of_the_budget_however_it_splits_its_calls():
    budget = MemoryBudget(100 * MIB)
    flood = [budget.claim(Caller(tenant="a", is_capped=True)) for _ in range(51)]
    for claim in flood[:50]:
        claim.resize(MIB)
    with pytest.raises(RequestError, match="--max-buffered-bytes") as caught:
        flood[50].resize(MIB)
    assert caught.value.status == 503
    budget.claim(Caller(tenant="b", is_capped=True)).resize(25 * MIB)
    for claim in flood:
        claim.release()
    assert budget.free == 75 * MIB


@pytest.mark.parametrize("reads", [True, False])
async def test_a_stream_may_make_more_than_the_budget_only_if_it_is_read(prepare, reads):
    call = await prepare(prompt="a", logprobs=20, max_tokens=2000, stream=True)
    cancelled = []
    bus = SimpleNamespace(cancel=lambda request, _: cancelled.append(request), release=len)
    stream = Stream(bus, call, lambda _: None)
    budget = MemoryBudget(MIB)
    claim = budget.claim(Caller())
    claim.follow(stream)
    logprobs = []

    async def generate():
        for start in range(2000):
            score = {"logprob": -start, "top_ids": [5] * 20, "top_logprobs": [0] * 20}
            event = pb.Event(request_id=call.requests[0].id, start=start)
            event.tokens.MergeFrom(pb.Tokens(ids=[5], scores=[score]))
            event.finish = pb.FINISH_REASON_LENGTH if start == 1999 else 0
            stream.receive(event)
            assert budget.free > 0
            await asyncio.sleep(0)

    async def read():
        async for deltas in claim.read(stream):
            logprobs.extend(score.logprob for delta in deltas for score in delta.scores)

    if reads:
        await asyncio.gather(generate(), read())
    else:
        await generate()
        assert "--max-buffered-bytes" in (await refusal(read())).message
    assert (len(logprobs) == 2000, bool(cancelled)) == (reads, not reads)
    assert logprobs == [-start for start in range(len(logprobs))]
    claim.release()
    assert budget.free == MIB
