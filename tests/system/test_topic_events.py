"""Topics that are deleted, recreated, truncated or grown under running services."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from tests.support import kafka
from tests.support.deployment import Deployment, connect, frozen
from tests.support.jobs import Pipeline, job, names
from tests.support.streams import Reader, client, undisturbed, until
from tests.support.telemetry import scrape

BODIES = [
    {"prompt": f"{i} sea", "seed": i, "max_tokens": 300, "ignore_eos": True} for i in range(6)
]
BODIES[0] |= {"n": 3}
LOSSES = "tailrace:kafka_losses_total"


@pytest.fixture(scope="module")
def fleet(broker, tiny):
    with Deployment(broker, tiny, core="fake", delay=0.008) as deployment:
        gateway = deployment.gateway("--gateway-id=g", "--max-reply-topics=4")
        engine = deployment.engine()
        api = connect(gateway, 1)
        yield SimpleNamespace(
            deployment=deployment,
            gateway=gateway,
            engine=engine,
            api=api,
            pipeline=Pipeline(deployment),
            outcomes=asyncio.run(undisturbed(api.url, BODIES)),
            broker=broker,
            prefix=deployment.prefix,
        )
        assert "Traceback" not in gateway.output + engine.output


async def topics_of(fleet, kind):
    return await kafka.topics(fleet.broker, f"{fleet.prefix}.{kind}")


async def recreate(fleet, topic, partitions, **config):
    await kafka.delete_topics(fleet.broker, topic)
    await kafka.create_topic(fleet.broker, topic, partitions, **config)


async def truncate_all(fleet, kind):
    for topic in await topics_of(fleet, kind):
        await kafka.truncate_topic(fleet.broker, topic)


@contextlib.asynccontextmanager
async def reports_loss(fleet, topic):
    """Check that the gateway counts and logs a loss in this topic during or after the block."""
    before = scrape(f"{fleet.api.url}/metrics")[LOSSES]
    log_length = len(fleet.gateway.output)
    yield
    await until(lambda: scrape(f"{fleet.api.url}/metrics")[LOSSES] > before, 20)
    lines = fleet.gateway.output[log_length:].splitlines()
    assert any("Kafka lost records" in line and topic in line for line in lines)


@contextlib.asynccontextmanager
async def midstream(fleet, chunks=20):
    """Run the block once every stream has this many chunks, and then check their outcomes."""
    readers = [Reader(body) for body in BODIES]
    async with client() as http:
        reading = asyncio.gather(*(reader.start(http, fleet.api.url) for reader in readers))
        await until(lambda: all(r.accepted and len(r.chunks) >= chunks for r in readers))
        yield
        await asyncio.wait_for(reading, 60)
    assert [reader.outcome for reader in readers] == fleet.outcomes


async def test_new_topics_fit_the_cap_of_managed_services(fleet):
    async with kafka.admin(fleet.broker) as admin:
        resource = ConfigResource(ConfigResourceType.TOPIC, fleet.pipeline.jobs)
        [response] = await admin.describe_configs([resource])
    settings = {entry[0]: entry[1] for entry in response.resources[0][-1]}
    assert settings["max.message.bytes"] == "8388608"


async def test_a_jobs_topic_that_is_recreated_is_read_from_its_start(fleet):
    before = names("before", 400)
    await fleet.pipeline.spread(before)
    await fleet.pipeline.answers(before)
    async with reports_loss(fleet, fleet.pipeline.jobs):
        # The new log is longer than the old one by the time that the gateway sees it.
        with frozen(fleet.gateway):
            await recreate(fleet, fleet.pipeline.jobs, 8)
            after = names("after", 600)
            await fleet.pipeline.spread(after)
        await fleet.pipeline.answers(after)


async def test_running_jobs_outlive_their_topic_and_commit_nothing_to_the_next(fleet):
    running = names("running", 40)
    for index, name in enumerate(running):
        line = job(name, max_tokens=150 + 3 * index, ignore_eos=True)
        await fleet.pipeline.send(line, partition=index % 8)
    await until(lambda: sum(fleet.api.load()[:2]) >= 20)
    await recreate(fleet, fleet.pipeline.jobs, 8)
    later = names("later", 100)
    await fleet.pipeline.spread(later)
    await fleet.pipeline.answers(running[:20] + later)


async def test_a_commit_beyond_the_end_of_the_log_skips_no_job(fleet):
    topic = f"{fleet.prefix}-stale"
    await kafka.create_topic(fleet.broker, topic)
    group = f"{fleet.prefix}.jobs.{topic}"
    async with AIOKafkaConsumer(
        bootstrap_servers=fleet.broker, group_id=group, enable_auto_commit=False
    ) as consumer:
        consumer.assign([TopicPartition(topic, 0)])
        await consumer.commit({TopicPartition(topic, 0): (500, "1:")})
    pipeline = Pipeline(fleet.deployment)
    pipeline.jobs = topic
    skipped = names("stale", 20)
    await pipeline.spread(skipped, partitions=1)
    with fleet.deployment.gateway("--jobs-topic", topic) as gateway:
        await pipeline.answers(skipped)
        assert "the log ends before the committed offset" in gateway.output


async def test_a_gateway_that_cannot_recreate_a_topic_turns_unready_and_says_why(fleet):
    jobs = f"{fleet.prefix}-own"
    replies = f"{fleet.prefix}.replies.h.shared"
    for topic in jobs, replies:
        await kafka.create_topic(fleet.broker, topic)
    flags = "--gateway-id=h", "--reply-topics=shared", "--jobs-topic", jobs
    # One broker cannot hold three replicas, so the gateway cannot create any topic.
    with fleet.deployment.gateway(*flags, "--replication-factor=3") as gateway:
        api = connect(gateway, 1)
        for topic in jobs, replies:
            await kafka.delete_topics(fleet.broker, topic)
            await until(lambda: api.http.get("/health").status_code == 503, 20)
            assert f"cannot create the topic {topic}" in api.http.get("/health").text
            await kafka.create_topic(fleet.broker, topic)
            await until(lambda: api.http.get("/health").status_code == 200, 20)
        assert api.ask(prompt="a")


async def test_new_partitions_are_read(fleet):
    await kafka.grow_topic(fleet.broker, fleet.pipeline.jobs, 16)
    grown = names("grown", 32)
    await fleet.pipeline.spread(grown, partitions=16)
    await fleet.pipeline.answers(grown)
    [requests] = await topics_of(fleet, "requests")
    async with midstream(fleet):
        await kafka.grow_topic(fleet.broker, requests, 8)
        await until(lambda: len(fleet.api.engines()[0]["partitions"]) == 8, 20)
    for index in range(8):
        assert fleet.api.ask(prompt=str(index))


async def test_jobs_that_are_deleted_unread_are_counted(fleet):
    async with reports_loss(fleet, fleet.pipeline.jobs):
        with frozen(fleet.gateway):
            await asyncio.sleep(0.5)  # until its last fetch has been answered
            await fleet.pipeline.spread(names("cut", 7), partitions=1)
            await kafka.truncate_topic(fleet.broker, fleet.pipeline.jobs)
            await fleet.pipeline.spread(["kept"], partitions=1)
        await fleet.pipeline.answers(["kept"])
    assert '"count": 7' in fleet.gateway.output


async def test_results_and_dead_letters_wait_for_their_topics(fleet):
    results = f"{fleet.prefix}.results"
    letters = f"{fleet.prefix}.dead-letters"
    async with reports_loss(fleet, results):
        await kafka.delete_topics(fleet.broker, results, letters)
        waiting = names("homeless", 50)
        await fleet.pipeline.spread(waiting)
        await fleet.pipeline.send(b"not json", headers=[("marker", b"m")])
        await fleet.pipeline.answers(waiting)
        await fleet.pipeline.dead_letter(b"m")
    assert len(await kafka.read(fleet.broker, letters, 1)) == 1


async def test_a_topic_that_refuses_records_makes_the_gateway_unready_and_loses_none(fleet):
    letters = f"{fleet.prefix}.dead-letters"
    await recreate(fleet, letters, 1, max_message_bytes=10)
    await fleet.pipeline.send(b"not json")
    await until(lambda: fleet.api.http.get("/health").status_code == 503, 20)
    assert letters in fleet.api.http.get("/health").json()["error"]
    await recreate(fleet, letters, 1)
    [letter] = await kafka.read(fleet.broker, letters, 1)
    assert letter.value == b"not json"
    await until(lambda: fleet.api.http.get("/health").status_code == 200, 20)


@pytest.mark.parametrize("kind", ["replies.g", "requests", "control"])
async def test_streams_go_on_and_the_next_call_works_when_a_topic_is_deleted(fleet, kind):
    topics = await topics_of(fleet, kind)
    async with reports_loss(fleet, topics[0]), midstream(fleet):
        await kafka.delete_topics(fleet.broker, *topics)
        assert await undisturbed(fleet.api.url, BODIES[1:2]) == fleet.outcomes[1:2]
    assert await topics_of(fleet, kind) == topics


async def test_calls_that_are_routed_to_partitions_that_do_not_come_back_are_answered(fleet):
    [requests] = await topics_of(fleet, "requests")
    await kafka.grow_topic(fleet.broker, requests, 12)
    await until(lambda: len(fleet.api.engines()[0]["partitions"]) == 12, 20)
    for index in range(12):  # so that the gateway's producer knows every partition
        assert fleet.api.ask(prompt=str(index))
    await kafka.delete_topics(fleet.broker, requests)
    assert await undisturbed(fleet.api.url, BODIES) == fleet.outcomes


@pytest.mark.parametrize("kind", ["replies.g", "requests", "control"])
async def test_streams_go_on_when_a_topic_is_recreated_at_once_with_one_partition(fleet, kind):
    async with midstream(fleet):
        for topic in await topics_of(fleet, kind):
            await recreate(fleet, topic, 1)
    async with client() as http:
        endless = Reader({"prompt": "a", "max_tokens": 8000, "ignore_eos": True})
        await endless.start(http, fleet.api.url, limit=150)
    await until(lambda: fleet.api.load()[:2] == (0, 0), 10)  # which shows that cancels work too


async def test_events_that_are_deleted_unread_are_generated_again(fleet):
    async with midstream(fleet):
        with frozen(fleet.gateway):
            await asyncio.sleep(0.7)  # until there are events that the gateway has not fetched
            await truncate_all(fleet, "replies.g")


async def test_requests_that_are_deleted_unread_are_sent_again(fleet):
    with frozen(fleet.engine) as thaw:
        await asyncio.sleep(0.5)  # until its last fetch has been answered
        async with midstream(fleet, chunks=0):
            await truncate_all(fleet, "requests")
            thaw()


async def test_a_stream_whose_events_were_deleted_cannot_be_resumed(fleet):
    async with client() as http:
        reader = Reader(BODIES[1] | {"resumable": True})
        await reader.start(http, fleet.api.url, limit=5)
        for topic in await topics_of(fleet, "replies.g"):
            await recreate(fleet, topic, 1)
        await asyncio.wait_for(reader.resume(http, fleet.api.url), 20)
    assert reader.error["code"] == 410


async def test_events_are_split_to_fit_their_topic_and_one_too_large_gets_413(fleet):
    for topic in await topics_of(fleet, "replies.g"):
        await recreate(fleet, topic, 1, max_message_bytes=1000)
    assert len(fleet.api.ask(prompt="a", n=64)["choices"]) == 64
    response = fleet.api.post(prompt=[7] * 400, prompt_logprobs=0)
    assert response.status_code == 413
    assert "output cannot be sent" in response.text


async def test_a_request_too_large_for_its_topic_gets_413_and_others_go_on(fleet):
    for topic in await topics_of(fleet, "requests") + await topics_of(fleet, "batch"):
        await recreate(fleet, topic, 4, max_message_bytes=100_000)
    await until(lambda: fleet.api.post(prompt="a").status_code == 200)
    for size in 150_000, 600_000:  # the broker refuses the first, and the gateway the second
        large = {"prompt": "a", "guided_regex": "a" * size}
        response = fleet.api.post(**large)
        assert response.status_code == 413
        assert "max.message.bytes" in response.text
        await fleet.pipeline.send(job(f"large-{size}", **large))
        [result] = (await fleet.pipeline.results(f"large-{size}")).values()
        assert result["response"]["status_code"] == 413
        assert fleet.api.ask(prompt="a")
