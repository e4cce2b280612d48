"""The parsers with which release 920afdb's streams are resumed."""

import itertools
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_gateway.frontend.output.delta import Delta, Reasoning, ToolCall
from tailrace_gateway.frontend.output.detokenizer import DetokenizeOptions, Detokenizer
from tailrace_gateway.frontend.output.parsers.released_tool_calls import FORMATS, ToolParsing

ARGUMENTS = {"city": 'a "}" \\ é', "days": [1, {"x": None}]}
ARGUMENTS_JSON = json.dumps(ARGUMENTS)
CALL_F = f'{{"name": "f", "arguments": {ARGUMENTS_JSON}}}'
CALL_G = '{"name": "g", "parameters": {}}'
FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>"),
    *(CALL_F, CALL_G, ARGUMENTS_JSON, "f", "[ARGS]", '{"name": 1}', '"\\ud800"'),
    *'[]{}<;,"\\ \né',
]


def parse(pieces, tool_format=None, reasoning="off", **tool_options):
    """Feed each piece of bytes as a token, and then a stop token. Return the deltas joined."""
    vocabulary = [*pieces, b""]
    stop_token_id = len(pieces)
    tokenizer = SimpleNamespace(special_ids=frozenset(), token_bytes=vocabulary.__getitem__)
    tools = ToolParsing(tool_format, ("f", "g"), **tool_options) if tool_format else None
    options = DetokenizeOptions(stop_token_ids={stop_token_id}, reasoning=reasoning, tools=tools)
    detokenizer = Detokenizer(0, tokenizer, options, request_id=b"id")
    whole = Delta(0)
    for token_id in range(len(vocabulary)):
        whole.extend(detokenizer.feed([token_id], is_last=False))
    # These two depend on how the text was split into tokens.
    whole.token_ids = []
    whole.stop_reason = None
    return whole


@settings(max_examples=1500)
@given(
    text=st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join),
    cuts=st.lists(st.integers(0, 150), max_size=30),
    tool_format=st.sampled_from([*FORMATS, "named", None]),
    reasoning=st.sampled_from(["off", "on", "opened"]),
)
def test_any_split_gives_the_same_parts(text, cuts, tool_format, reasoning):
    raw = text.encode()
    pieces = [raw[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    single_bytes = [bytes([byte]) for byte in raw]
    whole = parse([raw], tool_format, reasoning)
    assert parse(pieces, tool_format, reasoning) == whole
    assert parse(single_bytes, tool_format, reasoning) == whole
    assert "" not in whole.parts
    assert Reasoning("") not in whole.parts
    content, _, tool_calls = whole.by_kind()
    if reasoning == "off" and not tool_calls:
        assert content == text


@pytest.mark.parametrize(
    ("tool_format", "text", "content"),
    [
        ("hermes", f"So.\n<tool_call>\n{CALL_F}\n</tool_call>\n<tool_call>{CALL_G}", "So."),
        ("llama3_json", f"{CALL_F}; {CALL_G}", ""),
        ("llama3_json", f"<|python_tag|>{CALL_F}{CALL_G}\n", ""),
        ("mistral", f"[TOOL_CALLS] [{CALL_F}, {CALL_G}]", ""),
        ("mistral", f"So[TOOL_CALLS]f[ARGS]{ARGUMENTS_JSON}[TOOL_CALLS]g{{}}", "So"),
        ("required", f"[{CALL_F}, {CALL_G}]", ""),
    ],
)
def test_each_format_gives_its_calls(tool_format, text, content):
    whole = parse([text.encode()], tool_format)
    found_content, _, calls = whole.by_kind()
    assert found_content == content
    assert [call.name for call in calls] == ["f", "g"]
    assert [json.loads(call.arguments) for call in calls] == [ARGUMENTS, {}]
    assert calls[0].id != calls[1].id
    assert whole.finish_reason == "tool_calls"

    _, _, [call] = parse([text.encode()], tool_format, parallel=False, short_ids=True).by_kind()
    assert call.name == "f"
    assert len(call.id) == 9


def test_parts_keep_the_order_that_the_model_wrote():
    text = f"<think>a</think>b<tool_call>{CALL_F}</tool_call>c<tool_call>{CALL_G}"
    parts = parse([text.encode()], "hermes", "on").parts
    assert [type(part) for part in parts] == [Reasoning, str, ToolCall, str, ToolCall]
    assert (parts[0].text, parts[1], parts[3]) == ("a", "b", "c")


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {oops}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "argum'),
        ("llama3_json", '{"name": "Ada"}'),
        ("llama3_json", f"Write {CALL_F}"),
    ],
)
def test_what_is_not_a_call_stays_text(tool_format, text):
    whole = parse([text.encode()], tool_format)
    assert whole.parts == [text]
    assert whole.finish_reason == "stop"


@pytest.mark.parametrize(
    ("mode", "text", "parts"),
    [
        (
            "on",
            f"<think>a <tool_call>{CALL_F}</think>\n\nb",
            [Reasoning(f"a <tool_call>{CALL_F}"), "b"],
        ),
        ("opened", "a</think>b</think>", [Reasoning("a"), "b</think>"]),
        ("on", "<think>a</thi", [Reasoning("a</thi")]),
        ("on", "b <think>a</think>", ["b <think>a</think>"]),
    ],
)
def test_only_an_opening_thought_is_reasoning(mode, text, parts):
    assert parse([text.encode()], "hermes", mode).parts == parts
