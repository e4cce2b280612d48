"""Reasoning and tool calls, however the text is split."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.output.detokenizer import DetokenizeOptions, Detokenizer
from tailrace_gateway.frontend.output.parsers.tool_calls import FORMATS, ToolParsing

ARGUMENTS = {"city": 'a "}" \\ é', "days": [1, {"x": None}]}
RAW = json.dumps(ARGUMENTS)
CALL, OTHER = f'{{"name": "f", "arguments": {RAW}}}', '{"name": "g", "parameters": {}}'
BOTH = [("f", ARGUMENTS), ("g", {})]
FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>"),
    *(CALL, OTHER, RAW, "f", "[ARGS]", '{"name": 1}', '"\\ud800"', *'[]{}<;,"\\ \né'),
]


def parse(pieces, form=None, reasoning="off", **options):
    """Each piece is a token. Returns their deltas joined."""
    tokenizer = SimpleNamespace(special_ids=frozenset(), token_bytes=[*pieces, b""].__getitem__)
    tools = form and ToolParsing(form, ("f", "g"), **options)
    decoding = DetokenizeOptions(stop_token_ids={len(pieces)}, reasoning=reasoning, tools=tools)
    decoder, whole = Detokenizer(0, tokenizer, decoding, b"id"), Delta(0)
    for token in range(len(pieces) + 1):
        whole.extend(decoder.feed([token], last=False))
    whole.token_ids, whole.stop_reason = [], None
    return whole


@settings(max_examples=1500)
@given(
    text=st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join),
    cuts=st.lists(st.integers(0, 150), max_size=30),
    form=st.sampled_from([*FORMATS, "named", None]),
    reasoning=st.sampled_from(["off", "on", "opened"]),
)
def test_any_split_gives_the_same_result(text, cuts, form, reasoning):
    raw, marks = text.encode(), sorted(cuts)
    pieces = [raw[a:b] for a, b in zip([0, *marks], [*marks, None], strict=True)]
    whole = parse([raw], form, reasoning)
    assert parse(pieces, form, reasoning) == whole
    assert parse([bytes([byte]) for byte in raw], form, reasoning) == whole
    if reasoning == "off" and not whole.tool_calls:
        assert whole.text == text


@pytest.mark.parametrize(
    ("form", "text", "content"),
    [
        ("hermes", f"So.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{OTHER}", "So."),
        ("llama3_json", f"{CALL}; {OTHER}", ""),
        ("llama3_json", f"<|python_tag|>{CALL}{OTHER}\n", ""),
        ("mistral", f"[TOOL_CALLS] [{CALL}, {OTHER}]", ""),
        ("mistral", f"So[TOOL_CALLS]f[ARGS]{RAW}[TOOL_CALLS]g{{}}", "So"),
        ("required", f"[{CALL}, {OTHER}]", ""),
    ],
)
def test_each_format(form, text, content):
    whole = parse([text.encode()], form)
    assert [(call.name, json.loads(call.arguments)) for call in whole.tool_calls] == BOTH
    assert (whole.text, whole.finish_reason) == (content, "tool_calls")
    assert len({call.id for call in whole.tool_calls}) == 2
    [only] = parse([text.encode()], form, parallel=False, short_ids=True).tool_calls
    assert (only.name, len(only.id)) == ("f", 9)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {oops}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "argum'),
        ("llama3_json", '{"name": "Ada"}'),
        ("llama3_json", f"Write {CALL}"),
    ],
)
def test_what_is_no_call_stays_text(form, text):
    whole = parse([text.encode()], form)
    assert (whole.text, whole.tool_calls, whole.finish_reason) == (text, (), "stop")


@pytest.mark.parametrize(
    ("mode", "text", "reasoning", "content"),
    [
        ("on", f"<think>a <tool_call>{CALL}</think>\n\nb", f"a <tool_call>{CALL}", "b"),
        ("opened", "a</think>b</think>", "a", "b</think>"),
        ("on", "<think>a</thi", "a</thi", ""),
        ("on", "b <think>a</think>", "", "b <think>a</think>"),
    ],
)
def test_reasoning(mode, text, reasoning, content):
    whole = parse([text.encode()], "hermes", mode)
    assert (whole.reasoning, whole.text, whole.tool_calls) == (reasoning, content, ())
