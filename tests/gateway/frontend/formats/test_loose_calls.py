"""Calls as models really write them, which is not always as their templates do."""

import pytest

from tailrace_gateway.frontend.output.delta import Reasoning, ToolCall
from tests.support.replies import Speaker, calls_of, tool
from tests.support.templates import TEMPLATES

TOOLS = [tool("f", n={"type": "integer"}, s={"type": "string"}), tool("g"), tool("two words")]
F = '{"name": "f", "arguments": {"n": 1}}'
G = '{"name": "g"}'
ONE = ("f", {"n": 1})


@pytest.mark.parametrize(
    ("name", "written", "text", "calls"),
    [
        ("qwen3", '<tool_call>{"arguments": {"n": 1}, "name": "f"}', "", [ONE]),
        ("qwen3", '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}</tool_call>', "", [ONE]),
        ("qwen3", "<tool_call>{\"name\": 'f', 'arguments': {n: '1',}}</tool_call>", "", [ONE]),
        ("qwen3", f"<tool_call>[{F}, {G}]</tool_call>", "", [ONE, ("g", {})]),
        ("qwen3", f"<tool_call>{F[:-1]}</tool_call> Done.", " Done.", [ONE]),
        ("qwen3", '<tool_call>{"name": "h", "arguments": null}', "", [("h", {})]),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"s": 7}}', "", [("f", {"s": "7"})]),
        (
            "qwen3",
            '<tool_call>{"name": "f", "arguments": {"s": "a\nb\\d\\ud83d\\ude00\\ud800"}}',
            "",
            [("f", {"s": "a\nb\\d😀\ud800"})],
        ),
        ("qwen3.5", "<function=f><parameter=n> 1 </parameter></function>", "", [ONE]),
        (
            "qwen3.5",
            "<tool_call>\n<function=f>\n<parameter=n>\n1\n</function>\n</tool_call>",
            "",
            [ONE],
        ),
        ("qwen3.5", "<function=f><parameter=n>one</parameter>", "", [("f", {"n": "one"})]),
        ("qwen3.5", "<function=f><parameter=x>[1]</parameter>", "", [("f", {"x": [1]})]),
        (
            "qwen3.5",
            "<function=f>\n<parameter=s>\n\n  a</parameter>b \n\n</parameter>\n</function>",
            "",
            [("f", {"s": "\n  a</parameter>b \n"})],
        ),
        ("qwen3.5", "<function=two words></function>", "", [("two words", {})]),
        ("llama3", f"Let me look.\n\n{F}; {G}", "Let me look.", [ONE, ("g", {})]),
        ("llama3", '<|python_tag|>{"type": "function", "name": "g"}', "", [("g", {})]),
        ("lfm2", "<|tool_call_start|>[f(s='it's')]", "", [("f", {"s": "it's"})]),
        ("lfm2", "<|tool_call_start|>[f(1), f(n=1)]", "<|tool_call_start|>[f(1),", [ONE]),
        (
            "ministral",
            'So[TOOL_CALLS]f[CALL_ID]a1[ARGS]{"n": 1}[TOOL_CALLS]g{}',
            "So",
            [ONE, ("g", {})],
        ),
        ("mistral-nemo", f'[TOOL_CALLS] [{F[:-1]}, "id": "a1"}}]', "", [ONE]),
        ("mistral-nemo", f'[TOOL_CALLS][{{"name": 1}}, {F}]', '[TOOL_CALLS][{"name": 1},', [ONE]),
        (
            "gpt-oss",
            ' to=functions.f<|channel|>commentary json<|message|>{"n":1}<|call|>x',
            "",
            [ONE],
        ),
        ("granite3", f"<tool_call>[{F}]", "", [ONE]),
    ],
)
def test_a_call_is_found(speaker_of, name, written, text, calls):
    reply = speaker_of(name).say(written, tools=TOOLS)
    assert (reply.by_kind()[0], calls_of(reply)) == (text, calls)
    assert reply.finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3", '<tool_call>{"name": "f", "arguments": {oops}}</tool_call>'),
        ("qwen3", 'Write <tool_call> and then {"name": "f"}.  \n'),
        ("qwen3", '<tool_call>{"name": "f", "argum'),
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", '{"pet": "cat", "name": "f"}'),
        ("llama4", "[print(end='a')] and [1, 2]"),
        ("glm4.7", "<tool_call> is a tag"),
    ],
)
def test_what_is_not_a_call_stays_text(speaker_of, name, written):
    reply = speaker_of(name).say(written, tools=TOOLS)
    assert (reply.parts, reply.finish_reason) == ([written], "stop")


def test_parts_keep_the_order_that_the_model_wrote(speaker_of):
    written = f"<think>a</think>b<tool_call>{F}</tool_call>c<tool_call>{G}"
    parts = speaker_of("qwen3").say(written, tools=TOOLS).parts
    assert [type(part) for part in parts] == [Reasoning, str, ToolCall, str, ToolCall]
    assert parts[2].id != parts[4].id


def test_without_parallel_calls_only_the_first_counts(speaker_of):
    written = f"[TOOL_CALLS][{F}, {G}]"
    [call] = speaker_of("mistral-nemo").say(written, tools=TOOLS, parallel_tool_calls=False).parts
    assert (call.name, len(call.id)) == ("f", 9)


def test_deep_or_long_text_is_kept_whole(speaker_of):
    speaker = speaker_of("llama3")
    call = speaker.call(tools=TOOLS)
    unclosed = """{"type": '""" * 3000
    assert speaker.say_in_pieces(call, [unclosed.encode()]).parts == [unclosed]
    text = '{"name": ' * 300 + " " * 3000
    assert speaker.say_in_pieces(call, [each.encode() for each in text]).parts == [text]
    nested = '{"name": "g", "parameters": {"a": ' + "[" * 5000
    assert speaker.say_in_pieces(call, [nested.encode()]).parts[0].arguments.count("[") == 5000


UNKNOWN_FORM = {
    "start_anchor": "<start>assistant",
    "fields": {
        "thinking": {"open": "<muse>", "close": "</muse>"},
        "tool_calls": {
            "open_pattern": r"<run (?P<name>\w+)>",
            "close": "</run>",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<end>"},
    },
}


def test_a_response_template_describes_a_form_that_we_do_not_know(tmp_path):
    speaker = Speaker(tmp_path, TEMPLATES["qwen3"].template, ["<muse>", "</run>"], UNKNOWN_FORM)
    reply = speaker.say("<muse>Hm.</muse>So.<run f>n: 1\ns: 2</run><run g></run>", tools=TOOLS)
    assert reply.by_kind()[:2] == ("So.", "Hm.")
    assert calls_of(reply) == [("f", {"n": 1, "s": "2"}), ("g", {})]


def test_a_response_template_of_a_form_that_we_know_streams(tmp_path):
    field = {"open": "<TOOLCALL>", "close": "</TOOLCALL>", "content": "json"}
    described = {"start_anchor": "<start>", "fields": {"tool_calls": field}}
    speaker = Speaker(tmp_path, TEMPLATES["qwen3"].template, (), described)
    reply = speaker.say(f"<TOOLCALL>[{F[:-2]} ", is_cut_short=True, tools=TOOLS)
    assert reply.parts[0].arguments == '{"n": 1'
