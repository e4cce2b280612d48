"""/v1/responses, checked with the types of OpenAI's own SDK."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tailrace_gateway.apis.batch import LineIdentity, run_line
from tailrace_gateway.frontend.request import Caller
from tailrace_shared.errors import RequestError
from tests.support.scripted import CONTEXT, NUM_CACHED_TOKENS, events_of

PATH = "/v1/responses"
TOOLS = [{"type": "function", "name": "grind", "parameters": {"type": "object"}, "strict": False}]
CALL = '<tool_call>\n{"name": "grind", "arguments": {"sacks": 2}}\n</tool_call>'
REPLY = f"<think>Hm.</think>At once.{CALL}"
QUESTION = {"input": "Flour?", "tools": TOOLS}


def client_of(scripted):
    gateway = scripted.new_gateway()
    return openai.AsyncOpenAI(base_url="http://test/v1", api_key="-", http_client=gateway)


def without_ids(output):
    return [{key: item[key] for key in item if not key.endswith("id")} for item in output]


async def test_a_stream_has_typed_events_in_order_and_ends_with_the_whole_response(scripted):
    await scripted.will_say(REPLY)
    gateway = scripted.new_gateway()
    whole = (await gateway.post(PATH, json=QUESTION)).json()
    thought, message, call = Response.model_validate(whole).output
    assert (thought.content[0].text, message.content[0].text) == ("Hm.", "At once.")
    assert (call.name, call.arguments) == ("grind", '{"sacks": 2}')
    assert whole["usage"]["input_tokens_details"]["cached_tokens"] == NUM_CACHED_TOKENS
    assert whole["usage"]["output_tokens_details"]["reasoning_tokens"] > 0

    frames = events_of(await gateway.post(PATH, json=QUESTION | {"stream": True}))
    events = [json.loads(frame["data"]) for frame in frames]
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [frame["event"] for frame in frames] == [event["type"] for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    names = [event["type"].removeprefix("response.") for event in events]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    assert [name for name in names if not name.endswith("delta")] == [
        *("created", "in_progress"),
        *item("content_part.added", "reasoning_text.done", "content_part.done"),
        *item("content_part.added", "output_text.done", "content_part.done"),
        *item("function_call_arguments.done"),
        "completed",
    ]
    assert "".join(event.get("delta", "") for event in events) == 'Hm.At once.{"sacks": 2}'
    assert without_ids(events[-1]["response"]["output"]) == without_ids(whole["output"])


async def test_every_way_of_going_on_gives_the_prompt_that_chat_gives(scripted):
    await scripted.will_say(REPLY)
    first = await client_of(scripted).responses.create(instructions="Old.", **QUESTION)
    call_id = first.output[2].call_id
    result = {"type": "function_call_output", "call_id": call_id, "output": "done"}
    question = {"role": "user", "content": [{"type": "input_text", "text": "Flour?"}]}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    prompts = set()
    for fields in [
        {"previous_response_id": first.id, "input": [result]},
        {"input": [question, *first.output, result]},
        {"input": [question, *references, result]},
    ]:
        await client_of(scripted).responses.create(instructions="New.", tools=TOOLS, **fields)
        prompts.add(scripted.last_prompt)

    function = {"name": "grind", "arguments": '{"sacks": 2}'}
    reply = {"content": "At once.", "reasoning": "Hm.", "tool_calls": [{"function": function}]}
    messages = [
        {"role": "system", "content": "New."},
        {"role": "user", "content": "Flour?"},
        {"role": "assistant", **reply},
        {"role": "tool", "content": "done"},
    ]
    tools = [{"function": TOOLS[0]}]
    await client_of(scripted).chat.completions.create(model="", messages=messages, tools=tools)
    assert prompts == {scripted.last_prompt}


async def test_a_chain_keeps_all_its_turns_and_a_response_can_be_fetched(scripted):
    previous = None
    for turn in "abc":
        await scripted.will_say(turn.upper())
        create = client_of(scripted).responses.create
        previous = await create(input=turn, previous_response_id=previous and previous.id)
    turns = "<start>user a<end><start>assistantA<end><start>user b<end><start>assistantB<end>"
    assert scripted.last_prompt == f"{turns}<start>user c<end><start>assistant"
    assert await client_of(scripted).responses.retrieve(previous.id) == previous


async def test_only_its_own_tenant_finds_a_stored_response(scripted):
    gateway = scripted.new_gateway(keys=("ann", "bob"))

    async def post(key, **fields):
        headers = {"authorization": f"Bearer {key}"}
        return await gateway.post(PATH, json={"input": "a", **fields}, headers=headers)

    stored = (await post("ann")).json()
    not_stored = (await post("ann", store=False)).json()
    assert (stored["store"], not_stored["store"]) == (True, False)
    assert (await post("ann", previous_response_id=stored["id"])).status_code == 200
    for key, response_id in ("bob", stored["id"]), ("ann", not_stored["id"]), ("ann", "resp_é"):
        refusal = await post(key, previous_response_id=response_id)
        assert refusal.status_code == 404
        assert refusal.json()["error"]["param"] == "previous_response_id"


async def test_a_stream_is_resumed_after_any_event(scripted):
    await scripted.will_say(REPLY)
    body = QUESTION | {"stream": True, "resumable": True}
    response = await scripted.new_gateway().post(PATH, json=body)
    events = events_of(response)
    other = scripted.new_gateway()
    path = f"/v1/streams/{response.headers['x-stream-id']}"
    for num_seen, event in enumerate(events, start=1):
        resumed = await other.get(path, headers={"Last-Event-ID": event["id"]})
        assert events_of(resumed) == events[num_seen:]


async def test_an_answer_that_is_cut_short_is_incomplete(scripted):
    await scripted.will_say("At once.")
    create = client_of(scripted).responses.create
    response = await create(input="a", max_output_tokens=2)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    roomy = await create(input="a", max_output_tokens=CONTEXT)
    assert (roomy.status, roomy.output_text) == ("completed", "At once.")


async def test_a_failure_in_a_stream_reaches_the_client(scripted):
    await scripted.will_say("At once.")
    scripted.error = RequestError("it broke", status=500)
    with pytest.raises(openai.APIError, match="it broke"):
        async for _ in await client_of(scripted).responses.create(input="a", stream=True):
            pass
    frames = events_of(await scripted.new_gateway().post(PATH, json={"input": "a", "stream": True}))
    events = [json.loads(frame["data"]) for frame in frames[-2:]]
    error, failed = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert (error.message, failed.response.status) == ("it broke", "failed")


@pytest.mark.parametrize(
    ("fields", "in_grammar"),
    [
        ({"text": {"format": {"type": "json_schema", "schema": {"const": "rye"}}}}, "rye"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "grind"}}, "grind"),
    ],
)
async def test_a_format_or_a_choice_becomes_a_grammar(scripted, fields, in_grammar):
    await client_of(scripted).responses.create(input="a", **fields)
    assert in_grammar in scripted.requests[-1].sampling.grammar


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"tools": [{"type": "web_search"}]},
            "tools.0: only functions are supported, not 'web_search'",
        ),
        ({"input": [{"type": "computer_call"}]}, "'computer_call' is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image'"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "needs its call_id"),
        ({"input": []}, "input must not be empty"),
        ({"background": True}, "background is not supported"),
        ({"n": 2}, "n is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs is not supported"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs its schema"),
        ({"tool_choice": {"type": "allowed_tools", "tools": TOOLS}}, "names 'grind'"),
        ({"input": "a" * 2 * CONTEXT}, "maximum context length"),
    ],
)
async def test_bad_input_is_refused_before_the_first_byte(scripted, fields, cause):
    response = await scripted.new_gateway().post(PATH, json={"input": "a", "stream": True} | fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


async def test_a_batch_line_gives_the_same_ids_each_time(scripted):
    await scripted.will_say("At once.")
    line = {"url": PATH, "body": {"input": "a"}}
    identity = LineIdentity(digest=bytes(32))
    first, second = [
        await run_line(scripted.new_frontend(), identity, line, Caller()) for _ in "ab"
    ]
    assert (first["id"], first["output"]) == (second["id"], second["output"])
    assert (first["output"][0]["content"][0]["text"], first["store"]) == ("At once.", False)
