"""Write jobs to Kafka and read their results, with no Tailrace code.

Start the server with --kafka.  Usage: python pipeline.py [HOST:PORT [TOPIC_PREFIX]]
"""

import asyncio
import json
import sys
import uuid

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer


async def main(brokers="127.0.0.1:9092", prefix="tailrace"):
    waiting = {str(uuid.uuid4()): subject for subject in ("rivers", "mills", "bridges")}
    async with AIOKafkaProducer(bootstrap_servers=brokers, acks="all") as producer:
        for custom_id, subject in waiting.items():
            messages = [{"role": "user", "content": f"Say one thing about {subject}."}]
            body = {"messages": messages, "max_tokens": 40}
            job = {"custom_id": custom_id, "url": "/v1/chat/completions", "body": body}
            await producer.send_and_wait(f"{prefix}.jobs", json.dumps(job).encode())

    options = {"bootstrap_servers": brokers, "auto_offset_reset": "earliest"}
    async with AIOKafkaConsumer(f"{prefix}.results", **options) as consumer:
        while waiting:
            result = json.loads((await consumer.getone()).value)
            # A result may be delivered twice, so only the first for each custom_id is used.
            subject = waiting.pop(result["custom_id"], None)
            if subject:
                answer = result["error"] or result["response"]["body"]["choices"][0]["message"]
                print(f"{subject}: {answer}")


asyncio.run(main(*sys.argv[1:]))
