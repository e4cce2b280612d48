"""Resumable streams over HTTP, on both buses."""

import asyncio

import pytest

from tailrace_gateway.frontend.resume import format_stream_id, parse_stream_id
from tailrace_shared.v1.events_pb2 import Request
from tests.support.api import Api, sse_data
from tests.support.deployment import launcher
from tests.support.processes import Service
from tests.support.streams import Reader, client, undisturbed, until

CHAT = {"messages": [{"role": "user", "content": "a"}], "seed": 1, "n": 2, "ignore_eos": True}
ENDLESS = {"prompt": "a", "seed": 1, "max_tokens": 8000, "ignore_eos": True, "resumable": True}


@pytest.fixture(scope="module", params=["embedded", "kafka"])
def api(request, tiny):
    flags = ["--port=0", "--resume-window=2", "--max-request-time=5"]
    if request.param == "kafka":
        flags += "--kafka", request.getfixturevalue("broker"), "--topic-prefix=resume"
        flags += "--max-reply-topics=2", "--request-partitions=2"
    with Service("serve", tiny, *flags, launcher=launcher("fake", 0.002)) as server:
        yield Api(server.url)
        assert "Traceback" not in server.output


@pytest.fixture
async def http():
    async with client() as http:
        yield http


async def idle(api):
    await asyncio.sleep(0.6)  # through Kafka, an engine's load is up to half a second old
    await until(lambda: api.load() == (0, 0, 0), 2)


async def test_a_stream_read_in_pieces_equals_one_read_at_once(api, http):
    body = CHAT | {"max_tokens": 400, "resumable": True}
    pieces, whole = Reader(body), Reader(body)
    await pieces.start(http, api.url, limit=1)
    for limit in 2, 50, 300, None:
        await pieces.resume(http, api.url, limit)
    whole.stream_id = pieces.stream_id
    await whole.resume(http, api.url)
    assert (whole.chunks, whole.ids) == (pieces.chunks, pieces.ids)
    assert [pieces.outcome] == await undisturbed(api.url, [body])
    await pieces.resume(http, api.url)
    assert (pieces.done, pieces.chunks) == (True, whole.chunks)


async def test_a_stop_string_ends_a_stream_that_nobody_reads(api, http):
    body = ENDLESS | {"max_tokens": 200, "resumable": False}
    stop = api.ask(**body)["choices"][0]["text"][-30:-20]
    reader = Reader(ENDLESS | {"stop": stop})
    await reader.start(http, api.url, limit=1)
    await idle(api)
    await reader.resume(http, api.url)
    assert [reader.outcome] == await undisturbed(api.url, [body | {"stop": stop}])


async def test_delete_cancels_and_keeps_what_was_made(api, http):
    reader = Reader(ENDLESS)
    await reader.start(http, api.url, limit=3)
    assert api.http.delete(f"/v1/streams/{reader.stream_id}").status_code == 204
    await idle(api)
    again = Reader(ENDLESS)
    again.stream_id = reader.stream_id
    await again.resume(http, api.url)
    assert (again.error["code"], again.chunks[:3]) == (499, reader.chunks)


async def test_unknown_streams_and_expired_ones(api, http):
    reader = Reader(ENDLESS | {"max_tokens": 2})
    await reader.start(http, api.url)
    path = f"/v1/streams/{reader.stream_id}"
    guess = format_stream_id(parse_stream_id(reader.stream_id).position, Request(id=bytes(16)))
    for wrong in "x", "é", reader.stream_id[:-4], guess:
        for method in "GET", "DELETE":
            assert api.http.request(method, f"/v1/streams/{wrong}").status_code == 404
    assert api.http.get(path, headers={"Last-Event-ID": "-1"}).status_code == 400
    while (response := await http.get(api.url + path)).status_code == 200:  # noqa: ASYNC110
        await asyncio.sleep(0.5)
    assert (response.status_code, "expired" in response.text) == (410, True)


def test_only_streams_that_ask_are_resumable(api):
    assert api.post(prompt="a", resumable=True).json()["error"]["param"] == "resumable"
    response = api.post(prompt="a", stream=True)
    assert "x-stream-id" not in response.headers
    assert "\nid: " not in response.text


def reconnect_as_event_source(api, reader, last_id):
    headers = {"Accept": "text/event-stream", "Last-Event-ID": str(last_id)}
    return api.http.get(f"/v1/streams/{reader.stream_id}", headers=headers)


async def test_a_finished_stream_tells_an_event_source_not_to_reconnect(api, http):
    reader = Reader(ENDLESS | {"max_tokens": 5})
    await reader.start(http, api.url)
    last_id = int(reader.ids[-1])
    assert sse_data(reconnect_as_event_source(api, reader, last_id - 1).text) == reader.chunks[-1:]
    response = reconnect_as_event_source(api, reader, last_id)
    assert (response.status_code, response.content) == (204, b"")


async def test_so_does_a_cancelled_one(api, http):
    reader = Reader(ENDLESS)
    await reader.start(http, api.url, limit=3)
    api.http.delete(f"/v1/streams/{reader.stream_id}")
    await reader.resume(http, api.url)
    response = reconnect_as_event_source(api, reader, reader.ids[-1])
    assert (response.status_code, response.json()["error"]) == (499, reader.error)


def test_a_foreign_page_cannot_use_a_keyless_server(api):
    assert api.http.get("/v1/models", headers={"Origin": "https://a.example"}).status_code == 403
