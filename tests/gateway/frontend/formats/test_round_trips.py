"""What each family's template writes is parsed back to itself, however the text is split."""

import itertools
import json
from functools import cache
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_gateway.frontend.formats.calls import TOOL_FORMATS
from tailrace_gateway.frontend.formats.thoughts import THOUGHT_FORMATS
from tailrace_gateway.frontend.output.delta import Reasoning, ToolCall
from tailrace_gateway.settings import ReasoningParserName, ToolCallParserName
from tests.support.replies import QUESTION, calls_of, tool, tool_calls
from tests.support.templates import TEMPLATES

TOOLS = [
    tool(
        "write_file",
        text={"type": "string"},
        note={"anyOf": [{"type": "string"}, {"type": "null"}]},
        count={"type": "integer"},
        ratio={"type": "number"},
        force={"type": "boolean"},
        lines={"type": "array"},
        extra={"type": "object"},
    ),
    tool("mcp.ping-2"),
]
ONE_CALL_A_TURN = "gpt-oss", "llama3"
PYTHON_CALLS = "llama4", "lfm2", "olmo3"
# Each of these is a trap for some parser.
FRAGMENTS = [*"{}[]()<>\"'\\,:= \n\té😀", "12", "true", "<tool_call>", "</think>", "\\n", "```"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)
SCALARS = st.none() | st.booleans() | st.integers(-99, 10**20) | TEXTS
KEYS = st.sampled_from(["name", "a b", "arguments"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=4
)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": TEXTS,
        "note": st.none() | TEXTS,
        "count": st.integers(-9, 9),
        "ratio": st.floats(allow_nan=False, allow_infinity=False),
        "force": st.booleans(),
        "lines": st.lists(VALUES, max_size=2),
        "extra": st.dictionaries(KEYS, VALUES),
    },
)
CALLS = st.tuples(st.just("write_file"), ARGUMENTS) | st.just(("mcp.ping-2", {}))
CUTS = st.lists(st.integers(0, 300), max_size=40)


@cache
def call_with_tools(speaker):
    return speaker.call(tools=TOOLS)


def split(text, cuts):
    raw = text.encode()
    return [raw[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]


def test_the_flags_offer_every_format():
    assert set(get_args(ToolCallParserName)) == set(TOOL_FORMATS)
    assert set(get_args(ReasoningParserName)) == {"none", *THOUGHT_FORMATS}


def test_formats_are_found_with_no_flag(family, speaker):
    found = speaker.model.tokenizer.reply_format
    assert set(found.calls) == set(TOOL_FORMATS[TEMPLATES[family].tool_format])
    assert bool(found.thought) == bool(TEMPLATES[family].thought)


@settings(max_examples=40)
@given(
    calls=st.lists(CALLS, max_size=3),
    text=st.sampled_from(["", "One {moment}, <please> [sir]."]),
    thought=st.sampled_from(["", "Is 1 < 2?\n"]),
    cuts=CUTS,
)
def test_a_reply_parses_back_to_itself(family, speaker, calls, text, thought, cuts):
    calls = calls[:1] if family in ONE_CALL_A_TURN else calls
    thought = thought if TEMPLATES[family].thought else ""
    written = speaker.write(calls, content=text, reasoning=thought)
    call = call_with_tools(speaker)
    reply = speaker.say_in_pieces(call, split(written, cuts))
    assert calls_of(reply) == calls
    assert reply.by_kind()[:2] == (text, thought)
    assert reply.finish_reason == ("tool_calls" if calls else "stop")
    assert speaker.say_in_pieces(call, [written.encode()]).parts == reply.parts


@settings(max_examples=60)
@given(data=st.data(), cuts=CUTS)
def test_a_damaged_reply_gives_the_same_parts_for_any_split(speaker, data, cuts):
    whole = speaker.write([("write_file", {"text": "a", "lines": [1, "b"]})], reasoning="hm") * 2
    spans = st.tuples(st.integers(0, len(whole)), st.integers(0, 60))
    pieces = spans.map(lambda span: whole[span[0] :][: span[1]]) | st.sampled_from(FRAGMENTS)
    text = whole[: data.draw(st.integers(0, len(whole)))] + "".join(data.draw(st.lists(pieces)))
    call = call_with_tools(speaker)
    parts = speaker.say_in_pieces(call, [text.encode()]).parts
    assert speaker.say_in_pieces(call, split(text, cuts)).parts == parts
    assert speaker.say_in_pieces(call, split(text, range(len(text)))).parts == parts
    assert "" not in parts
    assert Reasoning("") not in parts


def test_arguments_stream_as_they_come(speaker):
    arguments = {"text": "  word" * 20, "lines": ["word"] * 20}
    token_ids = speaker.encode(speaker.write([("write_file", arguments)]))
    deltas = speaker.deltas(call_with_tools(speaker), token_ids)
    pieces = [part.arguments for delta in deltas for part in delta.parts]
    assert json.loads("".join(pieces)) == arguments
    assert max(map(len, pieces)) < len(', "lines": ["word"')


def test_no_text_of_a_call_that_is_cut_short_is_lost(speaker):
    written = speaker.write([("write_file", {"text": "abcdefgh"})])
    reply = speaker.say(
        written[: written.index("h", written.index("abc"))], is_cut_short=True, tools=TOOLS
    )
    assert [(call.name, call.arguments) for call in reply.parts] == [
        ("write_file", '{"text": "abcdefg')
    ]
    assert reply.finish_reason == "length"

    early = written[: written.index("write_") + 3]
    assert "wri" in speaker.say(early, is_cut_short=True, tools=TOOLS).by_kind()[0]


# gpt-oss makes one call a reply. In Python calls, nothing tells the next call from a string's text.
DAMAGES = [
    (family, damage)
    for family in TEMPLATES
    for damage in ("lose the quote", "lose a bracket", "add a word")
    if family != "gpt-oss" and not (family in PYTHON_CALLS and damage == "lose the quote")
]


@pytest.mark.parametrize(("name", "damage"), DAMAGES)
def test_a_broken_call_does_not_swallow_the_next(speaker_of, name, damage):
    speaker = speaker_of(name)
    calls = [("write_file", {"lines": ["lost"]}), ("write_file", {"count": 1})]
    written = "; ".join(speaker.write([each]) for each in calls)
    if name != "llama3":
        written = speaker.write(calls)
    written = written.replace("'", '"')
    quote = '<|"|>' if name == "gemma4" else '"'
    broken = {"lose the quote": "]", "lose a bracket": quote, "add a word": f"{quote} and]"}[damage]
    reply = speaker.say(written.replace(f"lost{quote}]", f"lost{broken}"), tools=TOOLS)
    first, second = (part for part in reply.parts if isinstance(part, ToolCall))
    assert "lost" in first.arguments
    assert (second.name, json.loads(second.arguments)) == calls[1]


def test_our_own_reply_can_be_sent_back(family, speaker):
    calls = tool_calls([("write_file", {"text": "first"}), ("write_file", {"text": "second"})])
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"result of {call['id']}"}
        for call in calls
    ]
    reply = {"role": "assistant", "content": None, "reasoning": "musing", "tool_calls": calls}
    prompt = speaker.prompt([*QUESTION, reply, *results], tools=TOOLS)
    expected = ["first", "second", "result of call_0", "result of call_1"]
    if family in ONE_CALL_A_TURN:
        expected = ["first", "result of call_0", "second", "result of call_1"]
    assert sorted(expected, key=prompt.index) == expected
    assert prompt.count("musing") == bool(TEMPLATES[family].thought)
