"""Thoughts: where they end, what they are free from, and how they are limited."""

import pytest

from tailrace_gateway.frontend.output.delta import Reasoning
from tailrace_shared.errors import RequestError
from tests.support.replies import QUESTION, Speaker, calls_of, tool
from tests.support.templates import TEMPLATES

THINKERS = [name for name, family in TEMPLATES.items() if family.thought]
WITH_TOKENS = [name for name in THINKERS if name not in ("olmo3", "nemotron")]
CALL = '<tool_call>{"name": "f"}</tool_call>'
YES = {"structured_outputs": {"choice": ["yes"]}}


def opening(text):
    return {"chat_template_kwargs": {"opening": text}}


@pytest.mark.parametrize(
    ("written", "fields", "parts"),
    [
        ("\n<think>a</think>\n\nb", {}, [Reasoning("a"), "b"]),
        ("a</think>b</think>", opening("<think>\n"), [Reasoning("a"), "b</think>"]),
        ("<think>a</thi", {}, [Reasoning("a</thi")]),
        ("b <think>a</think>", {}, ["b <think>a</think>"]),
        ("<think>a</think>b", {"include_reasoning": False}, ["b"]),
        ("<think>a. b</think>c. d", {"stop": "."}, [Reasoning("a. b"), "c"]),
        (f"<think>{CALL}</think>b", {"tools": [tool("f")]}, [Reasoning(CALL), "b"]),
    ],
)
def test_only_an_opening_thought_is_reasoning(speaker_of, written, fields, parts):
    assert speaker_of("qwen3").say(written, **fields).parts == parts


def test_a_call_ends_a_thought_that_is_never_closed(speaker_of):
    speaker = speaker_of("qwen3")
    reply = speaker.say(f"<think>a{CALL}", tools=[tool("f")])
    assert (reply.by_kind()[1], calls_of(reply)) == ("a", [("f", {})])
    cut = speaker.say(f"<think>a{CALL}", is_cut_short=True, tools=[tool("f")])
    assert cut.parts == [Reasoning(f"a{CALL}")]


def test_a_thought_that_the_caller_began_goes_on(speaker_of):
    messages = [*QUESTION, {"role": "assistant", "content": "<think>So"}]
    reply = speaker_of("qwen3").say(
        " it is</think>b", messages=messages, continue_final_message=True
    )
    assert reply.parts == [Reasoning(" it is"), "b"]


def test_a_thoughts_tokens_are_counted(speaker_of):
    assert speaker_of("qwen3").say("<think>abc</think>de").num_reasoning_tokens == 5


def test_a_stop_string_does_not_match_the_markers_of_messages(speaker_of):
    speaker = speaker_of("gpt-oss")
    reply = speaker.say(speaker.write(content="The final word", reasoning="a"), stop="final")
    assert reply.parts == [Reasoning("a"), "The "]


def test_with_no_parser_a_thought_stays_in_the_text(tmp_path):
    speaker = Speaker(tmp_path, TEMPLATES["qwen3"].template, reasoning_parser="none")
    assert speaker.say("<think>a</think>b").parts == ["<think>a</think>b"]


@pytest.mark.parametrize("name", THINKERS)
def test_a_constraint_begins_after_the_thought(speaker_of, name):
    speaker = speaker_of(name)
    call = speaker.call(**YES)
    assert speaker.allows(call, speaker.write(content="yes", reasoning="no < maybe"))
    assert speaker.allows(call, speaker.write(content="yes"))
    assert not speaker.allows(call, speaker.write(content="no", reasoning="yes"))
    assert not speaker.allows(call, TEMPLATES[name].thought[0] + "unfinished")


def test_only_the_end_of_the_prompt_says_whether_a_thought_is_open(speaker_of):
    speaker = speaker_of("qwen3")
    asks_about_the_tag = speaker.call([{"role": "user", "content": "<think>"}], **YES)
    assert speaker.allows(asks_about_the_tag, "yes")
    assert not speaker.allows(asks_about_the_tag, "a</think>yes")
    assert speaker.allows(speaker.call(**YES, **opening("<think>\n")), "a</think>\n\nyes")
    closed = speaker.call(**YES, **opening("<think>\n\n</think>\n\n"))
    assert not speaker.allows(closed, "<think>a</think>yes")


@pytest.mark.parametrize("fields", [{}, YES])
@pytest.mark.parametrize("name", WITH_TOKENS)
def test_a_budget_closes_the_thought_and_an_answer_still_comes(speaker_of, name, fields):
    speaker = speaker_of(name)
    call = speaker.call(thinking_token_budget=5, **fields)
    assert speaker.allows(call, speaker.write(content="yes", reasoning="12345"))
    assert speaker.allows(call, speaker.write(content="yes"))
    assert not speaker.allows(call, speaker.write(content="yes", reasoning="123456"))


def test_a_budget_leaves_calls_free(speaker_of):
    for speaker in map(speaker_of, WITH_TOKENS):
        call = speaker.call(thinking_token_budget=5, tools=[tool("f")])
        assert speaker.allows(call, speaker.write([("f", {"a": "b"})], reasoning="1"))


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("olmo3", {}, "is not one of its tokens"),
        ("qwen3", {"min_tokens": 2}, "cannot be combined with thinking_token_budget"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(speaker_of, name, fields, cause):
    with pytest.raises(RequestError, match=cause):
        speaker_of(name).call(thinking_token_budget=5, **fields)


def test_an_effort_of_none_closes_a_thought_that_the_template_always_opens(speaker_of):
    speaker = speaker_of("olmo3")
    call = speaker.call(reasoning_effort="none", **opening("<think>"))
    assert speaker.allows(call, "</think>b")
    assert not speaker.allows(call, "a</think>b")


@pytest.mark.parametrize("name", WITH_TOKENS)
def test_an_effort_of_none_stops_a_model_that_thinks_by_itself(speaker_of, name):
    speaker = speaker_of(name)
    call = speaker.call(reasoning_effort="none")
    assert speaker.allows(call, speaker.write(content="b"))
    assert not speaker.allows(call, speaker.write(content="b", reasoning="a"))


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "  "),
        ({"reasoning_effort": "low"}, "low True True"),
        ({"reasoning_effort": "none"}, "none False False"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"thinking": 1}}, "none False 1"),
    ],
)
def test_the_effort_reaches_the_template(tmp_path, fields, prompt):
    template = "{{ reasoning_effort }} {{ enable_thinking }} {{ thinking }}"
    assert Speaker(tmp_path, template).prompt(QUESTION, **fields) == prompt
