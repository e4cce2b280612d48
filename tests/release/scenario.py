"""Makes a release write every format, and stops it while requests and jobs are open."""

import asyncio
import contextlib
import json
import signal
import time

import psutil

from tests.release import builds, samples
from tests.support import kafka
from tests.support.jobs import job
from tests.support.streams import Reader, until

COMMON = {"model": builds.MODEL_NAME, "seed": 1, "max_tokens": 6, "ignore_eos": True}
MESSAGES = [{"role": "user", "content": "é the mill \U0001f30a"}]
SCHEMA = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOL = {"type": "function", "function": {"name": "sluice", "parameters": SCHEMA}}
SAMPLING = {
    "temperature": 0.8,
    "top_p": 0.9,
    "top_k": 50,
    "min_p": 0.001,
    "presence_penalty": 0.2,
    "frequency_penalty": 0.3,
    "repetition_penalty": 1.1,
    "logit_bias": {"70": 2},
    "bad_words": ["sea"],
    "stop_token_ids": [1],
    "min_tokens": 2,
    "priority": -1,
    "cache_salt": "salt",
}
STOPPED = {"allowed_token_ids": [66, 67], "stop": "bb", "include_stop_str_in_output": True}
FINISHED_STREAMS = {
    "prompts": {"prompt": ["the mill", "the sea"], "n": 2, "max_tokens": 3},
    "scores": {"prompt": "the mill race", "echo": True, "logprobs": 1, "prompt_logprobs": 1},
    "chat": {"messages": MESSAGES, "logprobs": True, "skip_special_tokens": False},
    "stop string": {"prompt": "the", "max_tokens": 40, **STOPPED},
    "tool": {"messages": MESSAGES, "tools": [TOOL], "tool_choice": "required", "max_tokens": 60}
    | {"parallel_tool_calls": False, "ignore_eos": False},
}
OPEN_STREAMS = {
    "open": {"prompt": "the wheel", "max_tokens": 100, **SAMPLING},
    "open with an adapter": {"messages": MESSAGES, "model": "tuned", "max_tokens": 100},
}
FINISHED_JOBS = [
    job("completion", **COMMON, logprobs=1),
    job("chat", "/v1/chat/completions", **COMMON, messages=MESSAGES, stream=True),
    job("invalid", **COMMON, top_p=7),
    b"not a job",
]
# The one in the middle is refused at once, which leaves a gap in the commit's open offsets.
OPEN_JOBS = [job("open 1", **COMMON), job("closed", **COMMON, top_p=7), job("open 2", **COMMON)]
UNSTARTED_JOB = job("unstarted", **COMMON)


class Scenario:
    def __init__(self, build, fleet, embedder, http):
        self.build = build
        self.fleet = fleet
        self.embedder = embedder
        self.http = http
        self.readers = {}

    async def run(self):
        """The dump of Kafka, each stream, and the results that the release then gave open jobs."""
        gateway = self.fleet.gateway(self.build, "--gateway-id=first")
        engine = self.fleet.engine(self.build)
        builds.wait_until_serving(gateway)
        await self.finish_some(gateway)
        successor = self.fleet.engine(self.build)
        successor.says("Serving")
        await self.leave_some_open(gateway, engine)
        await self.embed_and_expire()
        await self.hand_over(engine, successor)
        for service in gateway, successor:
            kill(service)
        await send_jobs(self.fleet, [UNSTARTED_JOB])
        dumped = await samples.dump(self.fleet.broker, self.fleet.prefix)
        return dumped, *await self.go_on()

    async def finish_some(self, gateway):
        for name, body in FINISHED_STREAMS.items():
            reader = self.reader(name, body)
            await reader.start(self.http, gateway.url)
            assert reader.done, (name, reader.error)
        await send_jobs(self.fleet, FINISHED_JOBS)
        await wait_for_results(self.fleet, "completion", "chat", "invalid")

    async def leave_some_open(self, gateway, engine):
        [core] = engine.children()
        core.suspend()
        bodies = OPEN_STREAMS | {"cancelled": {"prompt": "the river", "max_tokens": 100}}
        readers = [self.reader(name, body) for name, body in bodies.items()]
        reading = [asyncio.create_task(each.start(self.http, gateway.url)) for each in readers]
        await until(lambda: all(reader.accepted for reader in readers))
        # The model is so fast that its core may run only for an instant at a time.
        while min(len(reader.chunks) for reader in readers) < 3:
            core.resume()
            time.sleep(0.0005)  # noqa: ASYNC251 - the loop might not come back in time
            core.suspend()
            await asyncio.sleep(0.2)
        for task in reading:
            task.cancel()
        assert not any(reader.done for reader in readers), "the model was too fast: record again"
        await self.http.delete(f"{gateway.url}/v1/streams/{readers[-1].stream_id}")
        await send_jobs(self.fleet, OPEN_JOBS)
        await wait_for_results(self.fleet, "closed")

    async def embed_and_expire(self):
        """The gateway dies before the deadline, so that the error is the engine's own event."""
        flags = f"--model=embedder={self.embedder}", "--max-request-time=5", "--no-pipelines"
        gateway = self.fleet.gateway(self.build, "--gateway-id=second", *flags)
        flags = self.embedder, "--served-model-name=embedder", *self.fleet.flags
        with self.build.start("engine", *flags) as engine:
            engine.says("Serving")
            await asyncio.sleep(2)
            body = {"model": "embedder", "input": "the mill"}
            (await self.http.post(f"{gateway.url}/v1/embeddings", json=body)).raise_for_status()
        reader = self.reader("expired", {"messages": MESSAGES})
        await reader.start(self.http, gateway.url, limit=1)
        kill(gateway)
        await asyncio.sleep(7)

    async def hand_over(self, engine, successor):
        """Make both engines write their fence events, while neither can generate a token."""
        [core] = successor.children()
        core.suspend()
        engine.process.send_signal(signal.SIGTERM)
        engine.process.wait(60)
        await asyncio.sleep(10)

    async def go_on(self):
        gateway = self.fleet.gateway(self.build)
        self.fleet.engine(self.build)
        builds.wait_until_serving(gateway)
        streams = {}
        for name, first in self.readers.items():
            whole = Reader(first.body)
            whole.stream_id = first.stream_id
            await whole.resume(self.http, gateway.url)
            assert whole.chunks[: len(first.chunks)] == first.chunks
            streams[name] = {
                "body": first.body,
                "id": samples.renamed_stream_id(first.stream_id, self.fleet.prefix, samples.PREFIX),
                "chunks": first.chunks if name in OPEN_STREAMS else whole.chunks,
                "status": whole.error["code"] if whole.error else 200,
            }
            if name in OPEN_STREAMS:
                streams[name]["outcome"] = whole.outcome
        names = "open 1", "open 2", "unstarted"
        results = await wait_for_results(self.fleet, *names)
        return streams, {name: json.loads(results[name]["text"]) for name in names}

    def reader(self, name, body):
        reader = self.readers[name] = Reader(COMMON | body | {"resumable": True})
        reader.body["stream_options"]["continuous_usage_stats"] = name == "chat"
        return reader


async def send_jobs(fleet, lines, reply_topic=None):
    headers = [("origin", b"sample")]
    if reply_topic:
        headers.append(("reply-topic", reply_topic.encode()))
    async with kafka.producer(fleet.broker) as producer:
        for line in lines:
            await producer.send_and_wait(f"{fleet.prefix}.jobs", line, partition=0, headers=headers)


async def wait_for_results(fleet, *names, topic=None):
    def finals(records):
        return samples.finals([samples.as_json(record) for record in records])

    topic = topic or f"{fleet.prefix}.results"
    return finals(await kafka.read(fleet.broker, topic, lambda got: finals(got).keys() >= {*names}))


def kill(service):
    """With its core, which cannot end by itself while it is suspended."""
    children = service.children()
    service.process.kill()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
