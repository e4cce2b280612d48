"""An API that the gateway has never heard of can be plugged in, and then streams and resumes.

The toy API below is also the smallest example of how to write one.
"""

import json

import pytest

from tailrace_gateway.apis.base import JsonAPI, RequestBody, ResponseWriter
from tailrace_gateway.apis.batch import LineIdentity, run_line
from tailrace_gateway.apis.openai.api import OPENAI
from tailrace_gateway.apis.registry import APIS, Registry
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.input.options import Options
from tailrace_gateway.frontend.output.delta import Reasoning, ToolCall
from tailrace_gateway.frontend.request import Caller, FrontendRequest, WriterSpec
from tailrace_shared.errors import RequestError
from tests.support.scripted import events_of


class ToyBody(RequestBody):
    question: str
    shout: bool = False
    live: bool = False

    def to_request(self):
        return FrontendRequest(
            inputs=Chat(
                messages=[{"role": "user", "content": self.question}],
                tools=[{"function": {"name": "grind"}}],
            ),
            options=Options(stream=self.live, resumable=self.live),
            writer=WriterSpec("toy", {"shout": self.shout}),
        )


class ToyWriter(ResponseWriter):
    def whole(self, choices):
        return {"blocks": self.chunks(choices), "tokens": self.usage.completion_tokens}

    def opening(self):
        return [{"kind": "start"}]

    def chunks(self, deltas):
        blocks = []
        for delta in deltas:
            self.usage.add(delta)
            blocks += map(self._block, delta.parts)
        return blocks

    def closing(self):
        return [{"kind": "end", "tokens": self.usage.completion_tokens}]

    def _block(self, part):
        match part:
            case Reasoning():
                return {"kind": "thought", "text": part.text}
            case ToolCall():
                return {"kind": "call", "text": part.name}
            case str():
                text = part.upper() if self.call.writer.options["shout"] else part
                return {"kind": "words", "text": text}


def encode_toy_event(chunk):
    return f"event: {chunk['kind']}\ndata: {json.dumps(chunk)}\n\n".encode()


TOY = JsonAPI(
    name="toy",
    routes={"/toy/ask": ToyBody},
    make_writer=ToyWriter,
    error_body=lambda error: {"kind": "oops", "text": error.message},
    encode_event=encode_toy_event,
)
WITH_TOY = Registry(OPENAI, TOY)

REPLY = '<think>hm</think>first<tool_call>{"name": "grind"}</tool_call>then'
QUESTION = {"question": "why?", "shout": True}
BLOCKS = [
    {"kind": "thought", "text": "hm"},
    {"kind": "words", "text": "FIRST"},
    {"kind": "call", "text": "grind"},
    {"kind": "words", "text": "THEN"},
]


@pytest.fixture
async def engine(scripted):
    await scripted.will_say(REPLY, is_cut_short=True)
    return scripted


@pytest.fixture
def new_frontend(engine):
    return engine.new_frontend


@pytest.fixture
def new_gateway(engine):
    return lambda apis=WITH_TOY: engine.new_gateway(apis)


def join_blocks(chunks):
    blocks = []
    for chunk in chunks:
        if blocks and blocks[-1]["kind"] == chunk["kind"]:
            blocks[-1]["text"] += chunk["text"]
        else:
            blocks.append(dict(chunk))
    return blocks


async def test_a_whole_answer_keeps_its_parts_in_order(new_gateway, engine):
    response = await new_gateway().post("/toy/ask", json=QUESTION)
    assert response.json() == {"blocks": BLOCKS, "tokens": len(engine.token_ids)}


async def test_a_stream_is_resumed_after_any_event_on_another_gateway(new_gateway, engine):
    response = await new_gateway().post("/toy/ask", json=QUESTION | {"live": True})
    events = events_of(response)
    chunks = [json.loads(event["data"]) for event in events]
    end = {"kind": "end", "tokens": len(engine.token_ids)}
    assert join_blocks(chunks) == [{"kind": "start"}, *BLOCKS, end]
    assert [event["event"] for event in events] == [chunk["kind"] for chunk in chunks]

    other_gateway = new_gateway()
    path = f"/v1/streams/{response.headers['x-stream-id']}"
    for num_seen, event in enumerate(events, start=1):
        resumed = await other_gateway.get(path, headers={"Last-Event-ID": event["id"]})
        assert events_of(resumed) == events[num_seen:]


async def test_a_gateway_without_the_api_refuses_to_resume_its_stream(new_gateway):
    response = await new_gateway().post("/toy/ask", json=QUESTION | {"live": True})
    refusal = await new_gateway(APIS).get(f"/v1/streams/{response.headers['x-stream-id']}")
    assert refusal.status_code == 404
    assert "the stream's API, toy" in refusal.json()["error"]["message"]


async def test_errors_have_the_apis_own_shape(new_gateway, engine):
    gateway = new_gateway()
    refused = await gateway.post("/toy/ask", json={})
    assert refused.status_code == 400
    assert refused.json() == {"kind": "oops", "text": "question: Field required"}

    engine.error = RequestError("it broke", status=500)
    oops = {"kind": "oops", "text": "it broke"}
    whole = await gateway.post("/toy/ask", json=QUESTION)
    assert whole.status_code == 500
    assert whole.json() == oops
    streamed = await gateway.post("/toy/ask", json=QUESTION | {"live": True})
    assert events_of(streamed)[-1] == {"event": "oops", "data": json.dumps(oops)}


async def test_a_batch_line_can_use_the_api_and_gets_its_seed(new_frontend, engine, monkeypatch):
    seeds = []
    start = engine.start

    def record_seed(request, history):
        seeds.append(request.sampling.seed)
        start(request, history)

    monkeypatch.setattr(engine, "start", record_seed)
    identity = LineIdentity(digest=bytes(range(32)), custom_id="a")
    line = {"url": "/toy/ask", "body": QUESTION}
    response = await run_line(new_frontend(), identity, line, Caller(), apis=WITH_TOY)
    assert response["blocks"] == BLOCKS
    assert seeds == [identity.seed]


async def test_a_batch_line_cannot_be_resumable_under_another_name(new_frontend):
    line = {"url": "/toy/ask", "body": QUESTION | {"live": True}}
    with pytest.raises(RequestError, match="a job cannot be resumable"):
        await run_line(new_frontend(), LineIdentity(digest=b""), line, Caller(), apis=WITH_TOY)
