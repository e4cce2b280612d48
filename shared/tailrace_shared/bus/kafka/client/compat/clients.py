"""Opens and closes connections and clients, where their own methods fall short."""

import asyncio
from collections.abc import Mapping
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, errors
from aiokafka.conn import create_conn

from tailrace_shared.bus.kafka.client.compat.topic_ids import MetadataRequest

ABANDON_POLL_SECONDS = 0.01


async def try_to_connect(host: str, port: int, security: Mapping[str, Any]) -> None:
    """Open and close one connection. Unlike a client's `start`, it raises a failure's cause."""
    connection = await create_conn(host, port, **security)
    try:
        # aiokafka takes the refusal of an OAuth token for a welcome. Only a request shows it.
        cluster = await connection.send(MetadataRequest([]))
        if "sasl_oauth_token_provider" in security and not cluster.brokers:
            raise errors.AuthenticationFailedError("the broker refused the token")
    finally:
        connection.close()


async def force_close(client: AIOKafkaConsumer | AIOKafkaProducer) -> None:
    """Finish a `stop` that hung: end the client's sending or fetching, and close its sockets."""
    if isinstance(client, AIOKafkaProducer):
        parts = [client._sender, client.client]
    else:
        parts = [client._fetcher, client._client]
    for part in parts:
        if part is not None:  # a consumer that never started has no fetcher
            await asyncio.gather(part.close(), return_exceptions=True)


async def abandon(producer: AIOKafkaProducer) -> None:
    """Close a transactional producer at once, where its `stop` would send what it still holds."""

    async def give_up(*_: object) -> None:
        raise asyncio.CancelledError

    # The sender waits for its requests, which look for a lost coordinator without end.
    producer._sender._find_coordinator = give_up
    producer.client.coordinator_lookup = give_up
    producer._closed = True
    sending = producer._sender.sender_task
    while sending and not sending.done():
        sending.cancel()
        await asyncio.wait([sending], timeout=ABANDON_POLL_SECONDS)
    waiters = [producer._txn_manager.wait_for_transaction_end()]
    for batches in producer._message_accumulator._batches.values():
        waiters += [batch._drain_waiter for batch in batches]
    for waiter in waiters:
        if waiter and waiter.done() and not waiter.cancelled():
            waiter.exception()  # or asyncio logs that nobody has seen it
    await producer.client.close()


async def refresh_metadata(producer: AIOKafkaProducer) -> None:
    """Make the producer look at its topics now. By itself it does so every five minutes."""
    await producer.client.force_metadata_update()
