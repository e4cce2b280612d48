"""The checkout goes on from what a release really stored."""

import asyncio
import json
import shutil

import pytest

from tailrace_shared.v1 import events_pb2 as pb
from tests.release import builds, samples
from tests.release.compare import differences
from tests.release.scenario import send_jobs, wait_for_results
from tests.support import kafka
from tests.support.streams import Reader

# A job's ids come from its topic's name, which differs here. An error may be worded better.
VARYING = "id", "request_id", "created", "cached_tokens", "message"
VARYING_HEADERS = "attempt", "seq", "reason", "source"


@pytest.fixture(scope="module", params=builds.RELEASES)
def folder(request):
    return builds.RECORDED / request.param


@pytest.fixture(scope="module")
def fleet(broker, folder):
    """The checkout's services, on Kafka as it was when the release's were killed."""
    with builds.Fleet(broker, folder) as fleet:
        fleet.dump = samples.renamed(
            samples.load(folder, "kafka.json"), samples.PREFIX, fleet.prefix
        )
        asyncio.run(samples.restore(broker, fleet.dump))
        gateway = fleet.gateway(builds.CHECKOUT)
        fleet.engine(builds.CHECKOUT)
        builds.wait_until_serving(gateway)
        fleet.url = gateway.url
        yield fleet


async def resume(fleet, stream, seen):
    reader = Reader(stream["body"])
    reader.stream_id = samples.renamed_stream_id(stream["id"], samples.PREFIX, fleet.prefix)
    reader.chunks = stream["chunks"][:seen]
    reader.ids = [str(ordinal + 1) for ordinal in range(seen)]
    async with builds.client() as http:
        await reader.resume(http, fleet.url)
    return reader


def types_within(message):
    yield message.DESCRIPTOR.name
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for each in value if field.is_repeated else [value]:
                yield from types_within(each)


def test_bus_records_are_read_whole_and_hold_every_released_message(folder):
    seen = {pb.StreamId.DESCRIPTOR.name}  # which is in no record
    for record in samples.load(folder, "kafka.json")["records"]:
        if message := samples.message_of(record):
            message.DiscardUnknownFields()
            assert message.ByteSize() == len(samples.value_of(record)), record
            seen.update(types_within(message))
    released = samples.load(folder, "surface.json")["protos"][pb.__name__]
    assert released.keys() - seen == {"package", "FinishReason"}


async def test_streams_resume_with_the_chunks_that_the_release_sent(fleet, folder):
    for name, stream in samples.load(folder, "streams.json").items():
        reader = await resume(fleet, stream, seen=0)
        chunks = reader.chunks[: len(stream["chunks"])] if "outcome" in stream else reader.chunks
        assert differences(stream["chunks"], chunks) == [], name
        assert (reader.error["code"] if reader.error else 200) == stream["status"], name


async def test_open_requests_go_on_from_the_last_event_that_a_client_saw(fleet, folder):
    streams = [each for each in samples.load(folder, "streams.json").values() if "outcome" in each]
    assert streams
    for stream in streams:
        reader = await resume(fleet, stream, seen=len(stream["chunks"]))
        assert json.loads(json.dumps(reader.outcome)) == stream["outcome"]


async def test_open_jobs_are_done_and_closed_ones_are_not_repeated(fleet, folder):
    want = samples.load(folder, "open-jobs.json")
    results = await wait_for_results(fleet, *want)
    got = {name: json.loads(record["text"]) for name, record in results.items()}
    assert differences(want, got, VARYING) == []
    # A closed job lies below the open ones, so it would have been run again by now.
    before = samples.in_topic(fleet.dump["records"], "results")
    records = await kafka.read(fleet.broker, f"{fleet.prefix}.results", len(before) + len(want))
    assert len(records) == len(before) + len(want)


def as_read(record):
    """A result or a dead letter, as its consumer sees it."""
    is_result = samples.kind_of(record["topic"]) == "results"
    value = json.loads(record["text"]) if is_result else record["text"]
    return {"key": record["key"], "headers": dict(record["headers"]), "value": value}


async def test_the_same_jobs_get_results_and_dead_letters_of_the_same_form(broker, folder, fleet):
    records = fleet.dump["records"]
    finals = samples.finals(records)
    [letter] = samples.in_topic(records, "dead-letters")
    lines = [letter["text"].encode()]
    for record in samples.in_topic(records, "jobs"):
        if record["text"] != letter["text"] and json.loads(record["text"])["custom_id"] in finals:
            lines.append(record["text"].encode())
    topic = f"{fleet.prefix}.results.again"
    await kafka.create_topic(broker, topic)
    await send_jobs(fleet, lines, reply_topic=topic)

    results = await wait_for_results(fleet, *finals, topic=topic)
    letters = await kafka.read(broker, letter["topic"], 2)
    chunk = next(each for each in samples.in_topic(records, "results") if each["key"] == "chat")
    written = map(samples.as_json, await kafka.read(broker, topic, len(finals)))
    pairs = [
        *((finals[name], results[name]) for name in finals),
        (chunk, next(each for each in written if each["key"] == "chat")),
        (letter, samples.as_json(letters[1])),
    ]
    for released, now in pairs:
        assert differences(as_read(released), as_read(now), VARYING + VARYING_HEADERS) == []


def test_batch_output_is_continued_from_a_line_cut_short(folder, tmp_path):
    whole = (folder / "batch-output.jsonl").read_bytes().splitlines(keepends=True)
    output = tmp_path / "output"
    output.write_bytes(b"".join(whole[:3]) + whole[3][:50])
    builds.finish(builds.CHECKOUT.run_batch(folder, folder / "batch-input.jsonl", output))
    lines = output.read_bytes().splitlines(keepends=True)
    assert lines[:3] == whole[:3]
    varying = "created", "cached_tokens", "message"
    assert differences([*map(json.loads, whole)], [*map(json.loads, lines)], varying) == []


def test_finished_batch_output_is_left_as_it_is(folder, tmp_path):
    released = folder / "batch-output.jsonl"
    output = shutil.copy(released, tmp_path / "output")
    builds.finish(builds.CHECKOUT.run_batch(folder, folder / "batch-input.jsonl", output))
    assert output.read_bytes() == released.read_bytes()


def test_samples_name_no_host_and_no_folder(folder):
    for record in samples.in_topic(samples.load(folder, "kafka.json")["records"], "control"):
        message = samples.message_of(record)
        assert message.engine.engine_id.startswith("host-") or not message.HasField("engine")
        assert "/" not in "".join(message.engine.card.names)
    for path in folder.rglob("*.json*"):
        assert not any(root in path.read_text() for root in ("/tmp/", "/home/", "/root/")), path
