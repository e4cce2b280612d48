"""Batch lines and their results."""

import json

from tests.support import kafka


def job(custom_id, url="/v1/completions", **body):
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": {"prompt": "the"} | body}
    return json.dumps(line, ensure_ascii=False).encode()


def is_final(record):
    return dict(record.headers)["final"] == b"true"


def names(stem, count):
    return [f"{stem}-{index}" for index in range(count)]


def finals(records):
    """The first whole result for each custom_id."""
    found = {}
    for record in records:
        if is_final(record):
            found.setdefault(record.key.decode(), json.loads(record.value))
    return found


def text(result):
    assert result["error"] is None, result
    return result["response"]["body"]["choices"][0]["text"]


class Pipeline:
    """Writes a deployment's jobs and reads its results, as a user's own client would."""

    def __init__(self, deployment):
        self.broker = deployment.broker
        self.prefix = deployment.prefix
        self.jobs = f"{self.prefix}.jobs"

    async def send(self, *values, headers=(), partition=None, **options):
        async with kafka.producer(self.broker, **options) as producer:
            for value in values:
                await producer.send(self.jobs, value, b"key", partition, headers=list(headers))

    async def spread(self, names, partitions=8, **body):
        """Send a short job for each name, to each partition in turn."""
        async with kafka.producer(self.broker) as producer:
            for index, name in enumerate(names):
                line = job(name, **{"max_tokens": 2} | body)
                await producer.send(self.jobs, line, partition=index % partitions)

    async def answers(self, names):
        """Wait for the jobs, check that none failed, and return their texts by name."""
        results = await self.results(*names)
        return {name: text(result) for name, result in results.items()}

    async def records(self, *ids, topic="results"):
        """Wait for the jobs' final results, and return all their records."""
        ids = set(ids)

        def enough(records):
            return ids <= {each.key.decode() for each in records if is_final(each)}

        records = await kafka.read(self.broker, f"{self.prefix}.{topic}", enough)
        return [record for record in records if record.key.decode() in ids]

    async def results(self, *ids, **options):
        return finals(await self.records(*ids, **options))

    async def dead_letter(self, marker):
        """Wait for the dead letter that has this `marker` header."""

        def marked(records):
            return [record for record in records if ("marker", marker) in record.headers]

        records = await kafka.read(self.broker, f"{self.prefix}.dead-letters", enough=marked)
        return marked(records)[0]
