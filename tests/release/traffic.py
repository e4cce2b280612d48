"""Steady streams, resumed streams and jobs, each compared with an undisturbed answer."""

import asyncio
import contextlib
import itertools
import json
import random
from collections import Counter, defaultdict

from aiokafka import AIOKafkaConsumer

from tests.release import builds
from tests.support import kafka
from tests.support.api import path_for
from tests.support.jobs import job
from tests.support.streams import Reader, outcome_of_whole

KINDS = "streams", "resumed streams", "jobs"
CLIENTS_OF_A_KIND = 5
CHUNKS_ON_A_CONNECTION = 40
LOST_AFTER_SECONDS = 180
VARIANTS = [
    {},
    {"n": 2},
    {"stop": "the", "logprobs": 1},
    {"model": "tuned"},
    {"frequency_penalty": 0.3, "top_p": 0.9, "min_tokens": 5},
    {"structured_outputs": {"regex": "[a-z ]{400}"}},
]


def body(index):
    made = {"model": builds.MODEL_NAME, "seed": index, "max_tokens": 120, "return_token_ids": True}
    text = f"{index} to the sea"
    if index % 5 == 0:
        return made | {"messages": [{"role": "user", "content": text}]}
    return made | {"prompt": text} | VARIANTS[index % len(VARIANTS)]


BODIES = [body(index) for index in range(30)]


class Traffic:
    """Raises AssertionError at the first request that is lost, fails or differs."""

    def __init__(self, fleet, want, http):
        self.gateways = {}  # each open gateway's build, by its URL
        self.ended = Counter()
        self.resumed_across_builds = 0
        self._fleet = fleet
        self._want = want
        self._http = http
        self._numbers = itertools.count()
        self._random = random.Random(0)
        self._results = defaultdict(asyncio.Event)
        self._result_ids = {}
        self._stopping = False

    @contextlib.asynccontextmanager
    async def flowing(self):
        """Every request that is open at the end of the block must end too."""
        async with (
            kafka.producer(self._fleet.broker) as self._producer,
            asyncio.TaskGroup() as tasks,
        ):
            reading = tasks.create_task(self._read_results())
            requests = zip(KINDS, (self._stream, self._resumed_stream, self._job), strict=True)
            clients = [
                tasks.create_task(self._repeat(kind, request))
                for kind, request in requests
                for _ in range(CLIENTS_OF_A_KIND)
            ]
            yield
            self._stopping = True
            await asyncio.wait(clients)
            reading.cancel()

    async def wait_for_more(self, count):
        """Until so many more requests of each kind have ended."""
        before = self.ended.copy()
        while any(self.ended[kind] < before[kind] + count for kind in KINDS):  # noqa: ASYNC110
            await asyncio.sleep(0.1)

    async def check_cancel(self):
        reader = Reader(BODIES[1] | {"max_tokens": 1000, "ignore_eos": True, "resumable": True})
        url = self._pick_gateway()
        await reader.start(self._http, url, limit=1)
        assert reader.accepted, reader.error
        await self._http.delete(f"{url}/v1/streams/{reader.stream_id}")
        await reader.resume(self._http, url)
        assert not reader.done, "the engine did not heed a cancel"
        assert reader.error["code"] == 499, reader.error

    async def _repeat(self, kind, request):
        while not self._stopping:
            number = next(self._numbers)
            try:
                await asyncio.wait_for(request(number), LOST_AFTER_SECONDS)
            except TimeoutError:
                raise AssertionError(f"request {number}, one of the {kind}, was lost") from None
            self.ended[kind] += 1

    async def _stream(self, number):
        """Once it is accepted, nothing may break it: a gateway that is stopped drains."""
        reader = Reader(BODIES[number % len(BODIES)])
        while not reader.accepted:
            await reader.start(self._http, self._pick_gateway())
            await pause_if_refused(reader)
        self._compare(number, reader.outcome)

    async def _resumed_stream(self, number):
        reader = Reader(BODIES[number % len(BODIES)] | {"resumable": True})
        served_by = set()
        while not reader.done:
            url = self._pick_gateway()
            build = self.gateways[url]
            read = reader.resume if reader.accepted else reader.start
            await read(self._http, url, len(reader.chunks) + CHUNKS_ON_A_CONNECTION)
            if not reader.error:
                served_by.add(build)
            await pause_if_refused(reader)
        self._compare(number, reader.outcome)
        self.resumed_across_builds += len(served_by) > 1

    async def _job(self, number):
        made = BODIES[number % len(BODIES)]
        line = job(str(number), path_for(made), **made)
        await self._producer.send_and_wait(f"{self._fleet.prefix}.jobs", line)
        await self._results[number].wait()

    async def _read_results(self):
        """A job may run twice, and each of its results must then be the same."""
        async with AIOKafkaConsumer(
            f"{self._fleet.prefix}.results",
            bootstrap_servers=self._fleet.broker,
            auto_offset_reset="earliest",
        ) as consumer:
            async for record in consumer:
                result = json.loads(record.value)
                number = int(result["custom_id"])
                assert not result["error"], f"job {number} failed: {result['error']}"
                assert self._result_ids.setdefault(number, result["id"]) == result["id"], result
                self._compare(number, outcome_of_whole(result["response"]["body"]))
                self._results[number].set()

    def _pick_gateway(self):
        return self._random.choice(list(self.gateways))

    def _compare(self, number, outcome):
        want = self._want[number % len(BODIES)]
        assert outcome == want, f"request {number} gave {outcome}, and undisturbed {want}"


async def pause_if_refused(reader):
    """A client tries again after a 503 or a broken connection, and after nothing else."""
    if reader.error:
        assert reader.error["code"] in (None, 503), reader.error
        await asyncio.sleep(0.1)
