"""Writes a file's lines to a topic, and prints the first outputs of the pipeline that reads it.

python examples/pipelines/feed.py BROKER FILE INPUT_TOPIC [OUTPUT_TOPIC COUNT]
"""

import asyncio
import json
import logging
import sys
from pathlib import Path

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic


async def write(broker: str, lines: list[bytes], topic: str) -> None:
    admin = AIOKafkaAdminClient(bootstrap_servers=broker)
    await admin.start()
    await admin.create_topics([NewTopic(topic, num_partitions=4, replication_factor=1)])
    await admin.close()
    async with AIOKafkaProducer(bootstrap_servers=broker) as producer:
        for line in lines:
            await producer.send_and_wait(topic, line, key=str(json.loads(line)["id"]).encode())


async def read(broker: str, topic: str, count: int) -> None:
    async with AIOKafkaConsumer(
        bootstrap_servers=broker,
        auto_offset_reset="earliest",
        isolation_level="read_committed",  # With --exactly-once, this is what hides repeats.
    ) as consumer:
        while topic not in await consumer.topics():  # noqa: ASYNC110 - the pipeline creates it
            await asyncio.sleep(0.5)
        consumer.subscribe([topic])
        for _ in range(count):
            record = await consumer.getone()
            print(record.value.decode()[:300])


if __name__ == "__main__":
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # It logs each wait for a new topic.
    broker, path, input_topic, *output = sys.argv[1:]
    asyncio.run(write(broker, Path(path).read_bytes().splitlines(), input_topic))
    if output:
        output_topic, count = output
        asyncio.run(read(broker, output_topic, int(count)))
