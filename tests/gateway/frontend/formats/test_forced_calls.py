"""A forced call has the model's own form, and whatever its grammar allows fits the schema."""

import random
from typing import Literal

import jsonschema
import pydantic
import pytest

from tailrace_shared.errors import RequestError
from tests.support.replies import Speaker, calls_of, joined, tool
from tests.support.templates import TEMPLATES


class Stop(pydantic.BaseModel):
    town: str
    nights: int = pydantic.Field(default=1, ge=1, le=9)


class Trip(pydantic.BaseModel):
    by: Literal["rail", "sea"]
    note: str | None = None
    paid: bool = False
    stops: list[Stop]
    title: str = pydantic.Field(default="a", min_length=1, max_length=5)


SCHEMA = Trip.model_json_schema()
PLAN = {"type": "function", "function": {"name": "plan", "parameters": SCHEMA}}
TOOLS = [PLAN, tool("rest")]
TRIP = {"by": "sea", "note": "a\n b", "paid": True, "stops": [{"town": "Ny"}], "title": "up"}
FAVOURED = '"<}]),\n'  # without these, a random reply would seldom end


def random_reply(speaker, call, seed):
    matcher = speaker.matcher(call)
    choose = random.Random(seed)
    favoured = {*speaker.encode(FAVOURED), *speaker.tokenizer.added_tokens_decoder}
    token_ids = []
    while not matcher.is_accepting():
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        allowed = [each for each in range(mask.bit_length()) if mask >> each & 1]
        weights = [100 if each in favoured else 1 for each in allowed]
        chosen = choose.choices(allowed, weights)
        for ending in "\n</parameter>", "</think>":
            if choose.random() < 0.1 and matcher.validate_tokens(speaker.encode(ending)) == len(
                speaker.encode(ending)
            ):
                chosen = speaker.encode(ending)
        assert matcher.consume_tokens(chosen), matcher.get_error()
        token_ids += chosen
    return joined(speaker.deltas(call, token_ids))


def test_the_grammar_allows_what_the_template_writes(family, speaker):
    required = speaker.call(tools=TOOLS, tool_choice="required")
    written = speaker.write([("plan", TRIP)], reasoning="Hm.")
    if family == "lfm2":
        written = written.replace("'", '"')  # Of Python's two quotes, the grammar has JSON's.
    assert speaker.allows(required, written)
    assert speaker.allows(required, speaker.write([("rest", {})]))
    assert not speaker.allows(required, written.replace("sea", "air"))
    assert not speaker.allows(required, speaker.write(content="No."))
    if family not in ("gpt-oss", "llama3"):
        two = speaker.write([("rest", {})] * 2)
        assert speaker.allows(required, two)
        for fields in {"tool_choice": TOOLS[1]}, {"parallel_tool_calls": False}:
            single = speaker.call(**{"tools": TOOLS, "tool_choice": "required"} | fields)
            assert not speaker.allows(single, two)


def test_a_marker_that_is_not_a_token_is_forced_too(tmp_path):
    speaker = Speaker(tmp_path, TEMPLATES["qwen3"].template)
    call = speaker.call(tools=TOOLS, tool_choice=TOOLS[1])
    rest = '{"name": "rest", "arguments": {}}\n</tool_call>'
    assert speaker.allows(call, f"<tool_call>\n{rest}")
    assert speaker.allows(call, f"<tool_call>{rest}")
    assert not speaker.allows(call, rest)


def test_whatever_the_grammar_allows_fits_the_schema(speaker):
    call = speaker.call(tools=TOOLS, tool_choice=PLAN)
    for seed in range(8):
        reply = random_reply(speaker, call, seed)
        [(name, arguments)] = calls_of(reply)
        jsonschema.validate(arguments, SCHEMA)
        assert (name, reply.by_kind()[0], reply.finish_reason) == ("plan", "", "stop")


@pytest.mark.parametrize(
    ("choice", "written"),
    [
        ("required", '[{"name": "f", "arguments": {"day": "2026-01-02"}}]'),
        (tool("f"), '{"day": "2026-01-02"}'),
    ],
)
def test_a_schema_that_the_form_cannot_enforce_is_written_as_json(speaker_of, choice, written):
    speaker = speaker_of("qwen3.5")
    fields = {"tools": [tool("f", day={"type": "string", "format": "date"})], "tool_choice": choice}
    assert speaker.allows(speaker.call(**fields), written)
    assert calls_of(speaker.say(written, **fields)) == [("f", {"day": "2026-01-02"})]


def test_tools_and_a_response_format_work_together(speaker):
    fields = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    call = speaker.call(**fields)
    answers = '{"name": "Ada"}', '{"note": "<function=rest></function>"}'
    for written, text, calls in [
        (speaker.write([("rest", {})]), "", [("rest", {})]),
        *((speaker.write(content=answer), answer, []) for answer in answers),
    ]:
        assert speaker.allows(call, written)
        reply = speaker.say(written, **fields)
        assert (reply.by_kind()[0], calls_of(reply)) == (text, calls)
    assert not speaker.allows(call, speaker.write(content="No."))


STRICT_TOOLS = [{"function": PLAN["function"] | {"strict": True}}, tool("rest")]


@pytest.mark.parametrize("budget", [None, 3])
def test_a_strict_tool_is_enforced_once_the_model_begins_a_call(family, speaker, budget):
    if family == "olmo3" or not TEMPLATES[family].thought:
        budget = None
    if family in ("llama3", "llama4", "nemotron"):  # No token marks their calls.
        assert not speaker.call(tools=STRICT_TOOLS).requests[0].sampling.grammar
        return
    call = speaker.call(tools=STRICT_TOOLS, thinking_token_budget=budget)
    text = "" if family == "gpt-oss" else "One moment."
    written = speaker.write([("plan", TRIP)], content=text, reasoning="Hm.").replace("'", '"')
    assert speaker.allows(call, written)
    assert not speaker.allows(call, written.replace("sea", "air"))
    assert speaker.allows(call, written.replace("Hm.", "Hmm.")) == (budget is None)
    assert speaker.allows(call, speaker.write(content="No {need}.", reasoning="Hm."))
    reply = speaker.say(written, tools=STRICT_TOOLS)
    assert (reply.by_kind()[0], calls_of(reply)) == (text, [("plan", TRIP)])


def test_a_strict_tool_that_cannot_be_enforced_is_refused_by_name(speaker_of):
    loose = tool("tag", tags={"type": "array", "uniqueItems": True})
    assert speaker_of("qwen3").call(tools=[loose, *STRICT_TOOLS])
    loose["function"]["strict"] = True
    with pytest.raises(RequestError, match=r"'tag'.*uniqueItems"):
        speaker_of("qwen3").call(tools=[loose])
