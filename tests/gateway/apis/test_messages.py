"""/v1/messages, through Anthropic's own SDK."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tailrace_gateway.apis.batch import LineIdentity, run_line
from tailrace_gateway.frontend.request import Caller
from tailrace_shared.errors import RequestError
from tests.support.scripted import CONTEXT, NUM_CACHED_TOKENS, events_of

PATH = "/v1/messages"
TOOLS = [{"name": "grind", "input_schema": {"type": "object"}}]
CALL = '<tool_call>\n{"name": "grind", "arguments": {"sacks": 2}}\n</tool_call>'
REPLY = f"<think>Hm.</think>At once.{CALL}"
QUESTION = {"model": "", "max_tokens": 200, "messages": [{"role": "user", "content": "Flour?"}]}


def client_of(scripted, key="-", **options):
    gateway = scripted.new_gateway(**options)
    client = anthropic.AsyncAnthropic(
        base_url="http://test", api_key=key, http_client=gateway, max_retries=0
    )
    return client.messages


def blocks_of(message):
    return [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]


async def test_a_stream_builds_the_whole_message(scripted):
    await scripted.will_say(REPLY)
    whole = await client_of(scripted).create(tools=TOOLS, **QUESTION)
    Message.model_validate(whole.model_dump())
    thought, text, call = whole.content
    assert (thought.thinking, text.text, call.input) == ("Hm.", "At once.", {"sacks": 2})
    assert whole.stop_reason == "tool_use"

    async with client_of(scripted).stream(tools=TOOLS, **QUESTION) as stream:
        streamed = await stream.get_final_message()
    assert blocks_of(streamed) == blocks_of(whole)
    assert (streamed.stop_reason, streamed.usage) == (whole.stop_reason, whole.usage)

    question = {"model": "", "messages": QUESTION["messages"], "tools": TOOLS}
    counted = await client_of(scripted).count_tokens(**question)
    assert whole.usage.cache_read_input_tokens == NUM_CACHED_TOKENS
    assert counted.input_tokens == whole.usage.input_tokens + NUM_CACHED_TOKENS


async def test_a_stream_has_typed_events_and_is_resumed_after_any(scripted):
    await scripted.will_say(REPLY)
    body = QUESTION | {"tools": TOOLS, "stream": True, "resumable": True}
    response = await scripted.new_gateway().post(PATH, json=body)
    frames = events_of(response)
    events = [json.loads(frame["data"]) for frame in frames]
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    assert [frame["event"] for frame in frames if frame["event"] != "content_block_delta"] == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 3,
        *("message_delta", "message_stop"),
    ]
    other = scripted.new_gateway()
    path = f"/v1/streams/{response.headers['x-stream-id']}"
    for num_seen, frame in enumerate(frames, start=1):
        resumed = await other.get(path, headers={"Last-Event-ID": frame["id"]})
        assert events_of(resumed) == frames[num_seen:]


async def test_each_turn_of_an_agent_goes_on_from_the_last_prompt(scripted):
    """The billing line and the place of `cache_control` change from turn to turn."""
    await scripted.will_say(REPLY)
    marked = {"cache_control": {"type": "ephemeral"}}
    messages = [{"role": "user", "content": [{"type": "text", "text": "Flour?", **marked}]}]
    said = ""
    for turn in range(3):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={turn}"}
        system = [billing, {"type": "text", "text": "Be brief."}]
        fields = QUESTION | {"messages": messages, "system": system, "tools": TOOLS}
        reply = await client_of(scripted).create(**fields)
        assert scripted.last_prompt.startswith(said)
        said = scripted.last_prompt + REPLY
        result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "is_error": True}
        messages[0] = QUESTION["messages"][0]
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": [result | {"content": "No grain."}]})
    assert "Be brief." in said
    assert said.count("<start>tool Error: No grain.") == 2


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "1 2 3", "end_turn", None),
        ({"max_tokens": 1}, "1", "max_tokens", None),
        ({"stop_sequences": [" 3"]}, "1 2", "stop_sequence", " 3"),
        ({"max_tokens": 10 * CONTEXT}, "1 2 3", "end_turn", None),
    ],
)
async def test_stop_reasons(scripted, fields, text, reason, sequence):
    await scripted.will_say("1 2 3")
    reply = await client_of(scripted).create(**QUESTION | fields)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        text,
        reason,
        sequence,
    )


async def test_an_answer_may_fill_the_context(scripted):
    await scripted.will_say("1" * CONTEXT)
    reply = await client_of(scripted).create(**QUESTION | {"max_tokens": CONTEXT})
    assert reply.stop_reason == "model_context_window_exceeded"


async def test_a_last_turn_of_the_assistant_is_continued(scripted):
    messages = [*QUESTION["messages"], {"role": "assistant", "content": "Two"}]
    await client_of(scripted).create(**QUESTION | {"messages": messages})
    assert scripted.last_prompt.endswith("<start>assistantTwo")


async def test_the_text_of_a_broken_call_is_kept(scripted):
    await scripted.will_say(CALL.replace("2", "two"))
    reply = await client_of(scripted).create(tools=TOOLS, **QUESTION)
    assert "two" in reply.content[0].input["INVALID_JSON"]


@pytest.mark.parametrize(
    ("fields", "in_grammar"),
    [
        ({"tools": TOOLS, "tool_choice": {"type": "any"}}, "grind"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "grind"}}, "grind"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"const": "rye"}}}}, "rye"),
    ],
)
async def test_a_format_or_a_choice_becomes_a_grammar(scripted, fields, in_grammar):
    await client_of(scripted).create(**QUESTION | fields)
    assert in_grammar in scripted.requests[-1].sampling.grammar


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "'web_search_20250305'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "needs its source"),
        ({"messages": [{"role": "user", "content": [{"type": "video"}]}]}, "'video' is not"),
        ({"system": [{"type": "thinking", "thinking": "a"}]}, "system content cannot hold"),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
        ({"system": "a" * 2 * CONTEXT}, "prompt is too long"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "thoughts cannot be limited"),
    ],
)
async def test_bad_input_gets_anthropics_error_before_the_first_byte(scripted, fields, cause):
    response = await scripted.new_gateway().post(PATH, json=QUESTION | {"stream": True} | fields)
    body = response.json()
    assert (response.status_code, body["type"]) == (400, "error")
    assert body["error"]["type"] == "invalid_request_error"
    assert cause in body["error"]["message"]


async def test_other_errors_have_that_shape_too(scripted):
    assert await client_of(scripted, "ann", keys=("ann",)).create(**QUESTION)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        await client_of(scripted, "bob", keys=("ann",)).create(**QUESTION)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        await client_of(scripted).count_tokens(model="other", messages=QUESTION["messages"])

    await scripted.will_say("At once.")
    scripted.error = RequestError("it broke", status=500)
    with pytest.raises(anthropic.APIStatusError, match="it broke"):
        async with client_of(scripted).stream(**QUESTION) as stream:
            await stream.get_final_message()


async def test_a_batch_line_gets_a_message_or_anthropics_error(scripted):
    await scripted.will_say(REPLY)
    identity = LineIdentity(digest=bytes(32))
    line = {"url": PATH, "body": QUESTION | {"tools": TOOLS}}
    response = await run_line(scripted.new_frontend(), identity, line, Caller())
    body = json.loads(identity.encode_result(response))["response"]["body"]
    assert Message.model_validate(body).content[-1].input == {"sacks": 2}
    failed = json.loads(identity.encode_error(RequestError("no"), line))
    assert failed["response"]["body"]["type"] == "error"
