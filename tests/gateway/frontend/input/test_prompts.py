"""Long prompts are tokenized in bounded memory, and no further than they must be."""

import asyncio
import threading

import pytest

from tailrace_gateway.frontend.input import prompts
from tailrace_gateway.frontend.input.long_texts import SHORT_TEXT_BYTES, run_within_limit
from tailrace_shared.errors import RequestError
from tests.support.frontends import SilentBus, make_call, make_frontend

MIB = 1 << 20
TEXT = "the mill race carries the water, é "


@pytest.fixture
def tokenized_lengths(model, monkeypatch):
    """The number of characters in each call of the tokenizer."""
    lengths = []
    encode = model.tokenizer.encode

    def spy(texts, **options):
        lengths.append(sum(map(len, texts)))
        return encode(texts, **options)

    monkeypatch.setattr(model.tokenizer, "encode", spy)
    return lengths


@pytest.mark.parametrize("prompt", [TEXT * 60_000, [TEXT * 6000] * 10], ids=["one", "many"])
async def test_prompts_that_are_far_too_long_are_refused_mostly_unread(
    model, tokenized_lengths, prompt
):
    frontend = make_frontend(model, SilentBus({"max_model_len": 20_000}))
    with pytest.raises(RequestError, match="maximum context length") as caught:
        await make_call(frontend, prompt=prompt)
    assert caught.value.status == 400
    assert sum(tokenized_lengths) <= 2 * SHORT_TEXT_BYTES


async def test_a_long_text_that_just_fits_is_not_refused(model, monkeypatch):
    monkeypatch.setattr(prompts, "USUAL_CHARACTERS_PER_TOKEN", 1)
    text = TEXT * 6000
    [token_ids] = await model.tokenizer.encode([text], add_special_tokens=True)
    frontend = make_frontend(model, SilentBus({"max_model_len": len(token_ids) + 1}))
    call = await make_call(frontend, prompt=["a", text, text[:9]], max_tokens=1)
    assert len(call.prompts) == 3
    assert call.prompts[1] == token_ids


async def test_truncation_tokenizes_only_the_end_and_never_keeps_too_little(
    model, tokenized_lengths
):
    frontend = make_frontend(model, max_tokenize_bytes=2000)
    text = TEXT * 1000
    call = await make_call(frontend, prompt=text, truncate_prompt_tokens=100)
    assert sum(tokenized_lengths) <= 2000
    [token_ids] = await model.tokenizer.encode([text], add_special_tokens=True)
    assert call.prompts == [token_ids[-100:]]
    with pytest.raises(RequestError, match="--max-tokenize-bytes") as caught:
        await make_call(frontend, prompt=text, truncate_prompt_tokens=5000)
    assert caught.value.status == 413


async def test_a_cancelled_long_text_counts_until_its_thread_ends_and_short_ones_never_wait(model):
    may_finish = threading.Event()
    num_started = 0

    def slow_work():
        nonlocal num_started
        num_started += 1
        return asyncio.to_thread(may_finish.wait, 20)

    def run(work, size):
        return run_within_limit(model.tokenizer, work, size=size, limit=2 * MIB)

    tasks = [asyncio.create_task(run(slow_work, MIB)) for _ in range(5)]
    await asyncio.sleep(0)
    tasks.pop(0).cancel()
    assert await run(lambda: asyncio.sleep(0.05, "short"), 100) == "short"
    assert num_started == 2
    may_finish.set()
    assert await asyncio.gather(*tasks) == [True] * 4
