"""Grammars as the gateway writes them and as the engine follows them."""

import asyncio
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from llguidance import grammar_from

from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.structured.grammars import GrammarCompiler
from tailrace_engine.structured.masks import Constraint
from tailrace_gateway.frontend.grammars import check as grammar_check
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.input.options import Options
from tailrace_shared.errors import RequestError
from tests.support.checkpoints import find
from tests.support.engines import random_tokens
from tests.support.families import VOCAB
from tests.support.frontends import build_grammar

LABELS = [f"label_{number}" for number in range(2500)]
ALTERNATIVES = " | ".join(map(json.dumps, LABELS))
OPTIONAL = {"properties": {label: {"type": "null"} for label in LABELS[:600]}}


@pytest.fixture(scope="module")
def compile_grammar(tiny):
    return GrammarCompiler(find(tiny), VOCAB)


@pytest.fixture(scope="module")
def encode(tiny):
    return find(tiny).load_tokenizer().encode


async def build(chat=None, tenant="", **wanted):
    options = Options(structured_outputs=wanted or None)
    return await build_grammar(options, chat, tenant)


def grammar_of(chat=None, **wanted):
    return asyncio.run(build(chat, **wanted))


def masks_along(matcher, tokens):
    masks = [matcher.allowed()]
    for token in tokens:
        matcher.consume(token, may_be_slow=False)
        masks.append(matcher.allowed())
    return masks


def assert_allows(matcher, tokens):
    *masks, (_, may_end) = masks_along(matcher, tokens)
    assert all(allowed >> token & 1 for (allowed, _), token in zip(masks, tokens, strict=True))
    assert may_end


@pytest.mark.parametrize(
    ("wanted", "text"),
    [
        ({"choice": LABELS}, "label_2499"),
        ({"choice": [f"{number:x}" for number in range(60_000)]}, "beef"),
        ({"choice": ["a\x7f", "b"]}, "a\x7f"),
        ({"grammar": f"start: {ALTERNATIVES}"}, "label_7"),
        ({"grammar": f"root ::= {ALTERNATIVES}"}, "label_7"),
        ({"json": {"enum": [[label] for label in LABELS]}}, '["label_7"]'),
        ({"json": OPTIONAL}, '{"label_7": null}'),
    ],
    ids=["choice", "huge choice", "DEL", "Lark", "GBNF", "enum of arrays", "optional properties"],
)
def test_a_grammar_does_not_fail_for_its_size_or_form(compile_grammar, encode, wanted, text):
    assert_allows(compile_grammar(grammar_of(**wanted)), encode(text))


def test_a_call_may_be_required_of_2500_tools(compile_grammar, encode):
    tools = [{"type": "function", "function": {"name": label}} for label in LABELS]
    chat = Chat(messages=[{"role": "user", "content": "a"}], tools=tools, tool_choice="required")
    text = '[{"name": "label_7", "arguments": {}}]'
    assert_allows(compile_grammar(grammar_of(chat)), encode(text))


def test_a_choice_has_the_masks_of_llguidances_own(compile_grammar, encode):
    labels = ["", "the", "the water", "the wheel", "é", 'a"\n']
    grammars = grammar_of(choice=labels), grammar_from("choice", labels)
    for label in labels:
        got, want = (masks_along(compile_grammar(each), encode(label)) for each in grammars)
        assert got == want


def test_a_long_gbnf_text_is_converted_outside_the_gateway(monkeypatch):
    text = "root ::= " + '"a" [0-9]+ ' * 200
    want = grammar_from("grammar", text)
    monkeypatch.setitem(grammar_check.TASKS, "convert", None)
    assert grammar_of(grammar=text) == want
    with pytest.raises(RequestError, match=r"Expected '\)'"):
        grammar_of(grammar=text + "(")


async def test_long_grammars_hold_up_no_short_one_and_no_other_tenant(monkeypatch):
    def run_in_subprocess(task, text):
        if "held" in text:
            release.wait(120)
        return ""

    release = threading.Event()
    monkeypatch.setattr(grammar_check, "run_in_subprocess", run_in_subprocess)
    long = "a" * grammar_check.MAX_LENGTH_CHECKED_HERE
    held = asyncio.gather(*(build(regex=f"held {number} {long}") for number in range(40)))
    await asyncio.sleep(0)
    for _ in range(3):
        assert await build(regex="a")
        assert await build(tenant="other", regex=long)
    release.set()
    assert all(await held)


def test_a_slow_token_is_consumed_without_the_gil(compile_grammar, encode):
    matcher = compile_grammar("start: x\nx: x x | /./")
    [token] = encode(" the")
    inside = []

    def consume():
        for _ in range(25):
            inside.append(True)
            matcher.consume(token, may_be_slow=True)
            inside.clear()

    matcher.consume(token, may_be_slow=True)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # this thread now runs only when the other lets it
    try:
        with ThreadPoolExecutor(1) as thread:
            consuming = thread.submit(consume)
            ran_meanwhile = False
            while not consuming.done():
                ran_meanwhile |= bool(inside)
                time.sleep(0.001)
            consuming.result()
    finally:
        sys.setswitchinterval(interval)
    assert ran_meanwhile


def test_a_token_has_the_same_effect_with_or_without_the_gil(compile_grammar, encode):
    grammar = grammar_of(json_object=True)
    tokens = encode('{"the water": [1, "é"]}')
    matcher = compile_grammar(grammar)
    for token, want in zip(tokens, masks_along(compile_grammar(grammar), tokens)[1:], strict=True):
        matcher.consume(token, may_be_slow=True)
        assert matcher.allowed() == want


def test_bad_words_are_matched_in_the_output_alone():
    words = ((7,), (0, 1), (1, 1, 2), (256, 3), (0, 1, 0, 4))
    constraint = Constraint(AddRequest(0, [0, 1, 0], Sampling(99, bad_words=words)), None, VOCAB)
    output = []
    for token in ([0, 1, 256][index] for index in random_tokens(99, 3)):
        allowed = int.from_bytes(constraint.mask(), "little")
        banned = {each for each in range(VOCAB) if not allowed >> each & 1}
        assert banned == {w[-1] for w in words if (*output, w[-1])[-len(w) :] == w}
        constraint.append(token, may_be_slow=False)
        output.append(token)
