"""Makes every Kafka client, and explains why the brokers cannot be reached."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import structlog
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.conn import create_conn
from aiokafka.errors import KafkaError

from tailrace_shared.bus.kafka.client.timeout import loop_timeout
from tailrace_shared.bus.kafka.names import TopicNames
from tailrace_shared.bus.kafka.settings import KafkaSettings
from tailrace_shared.errors import StartupError, first_line

T = TypeVar("T")
log = structlog.get_logger()

LARGEST_RECORD_BYTES = 1 << 30  # the producer's limit is left to each topic
PROBE_SECONDS = 2
CLOSE_SECONDS = 2
RETRY_SECONDS = 0.25


class TopicError(Exception):
    """A topic cannot be used for now. The message says why."""


TRANSIENT = (KafkaError, OSError, TopicError)  # OSError covers timeouts


class Connection:
    def __init__(self, settings: KafkaSettings) -> None:
        if not settings.kafka:
            raise StartupError("name the brokers with --kafka HOST:PORT")
        self.settings, self.names = settings, TopicNames(settings.topic_prefix)
        self.problem: str | None = None  # the last failure's cause
        self.dead_letters = 0
        self.losses = 0
        self.brokers = settings.brokers  # and those that the cluster names, once it has answered
        self._security = security_options(settings)
        # A request to join a group is held for up to a whole session.
        self._timeout_ms = round(max(10, settings.kafka_session_timeout + 4) * 1000)
        # It logs every retry, without the cause; `report` says the cause once.
        logging.getLogger("aiokafka").setLevel(logging.CRITICAL)

    def consumer(self, **options: Any) -> contextlib.AbstractAsyncContextManager[Any]:
        safe = {"enable_auto_commit": False, "auto_offset_reset": "earliest"}
        return started(AIOKafkaConsumer(**self._options(), **safe | options))

    def producer(self, *, idempotent: bool) -> Any:
        return AIOKafkaProducer(
            **self._options(),
            acks="all",
            enable_idempotence=idempotent,
            max_request_size=LARGEST_RECORD_BYTES,
        )

    @contextlib.asynccontextmanager
    async def admin(self) -> AsyncIterator[Any]:
        """Short-lived, as it never refreshes its list of brokers."""
        client = AIOKafkaAdminClient(**self._options())
        try:
            await client.start()
            yield client
        finally:
            await client.close()

    async def keep_trying(self, action: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await action()
            except TRANSIENT as error:
                await self.report(error)
                await asyncio.sleep(RETRY_SECONDS)

    async def explain(self, error: BaseException) -> str:
        if isinstance(error, TopicError):
            return str(error)
        return await self.diagnose() or f"Kafka failed: {first_line(error)}"

    async def report(self, error: BaseException) -> str:
        problem = await self.explain(error)
        if problem != self.problem:
            log.warning("trouble with Kafka", cause=problem)
        self.problem = problem
        return problem

    def report_loss(self, topic: str, cause: str, **details: int) -> None:
        self.losses += 1
        log.error("Kafka lost records", topic=topic, cause=cause, **details)

    def recovered(self) -> None:
        if self.problem:
            log.info("Kafka works again")
        self.problem = None

    async def diagnose(self) -> str | None:
        """Why no broker lets us in, or None if one does."""
        causes = await asyncio.gather(*map(self._probe, self.brokers))
        return (
            f"Kafka at {self.settings.kafka} is unreachable: {causes[0]}" if all(causes) else None
        )

    async def _probe(self, address: str) -> str | None:
        host, _, port = address.rpartition(":")
        try:
            async with loop_timeout(PROBE_SECONDS):
                connection = await create_conn(host.strip("[]"), int(port), **self._security)
        except TimeoutError:
            return f"no answer in {PROBE_SECONDS} s"
        except ConnectionRefusedError:
            return "connection refused"
        except (KafkaError, ConnectionResetError) as error:
            return f"{first_line(error)} (check the TLS and SASL flags)"
        except (OSError, ValueError) as error:
            return first_line(error)
        connection.close()
        return None

    def _options(self) -> dict[str, Any]:
        return {
            "bootstrap_servers": self.brokers,
            "client_id": "tailrace",
            "request_timeout_ms": self._timeout_ms,
            "retry_backoff_ms": 50,
            **self._security,
        }


def security_options(settings: KafkaSettings) -> dict[str, Any]:
    tls = settings.kafka_tls or settings.kafka_ca_file or settings.kafka_cert_file
    options: dict[str, Any] = {"security_protocol": "SSL" if tls else "PLAINTEXT"}
    if tls:
        try:
            context = ssl.create_default_context(cafile=settings.kafka_ca_file)
            if settings.kafka_cert_file:
                context.load_cert_chain(settings.kafka_cert_file, settings.kafka_key_file)
        except OSError as error:
            raise StartupError(
                f"cannot load --kafka-ca-file, --kafka-cert-file or --kafka-key-file: {error}"
            ) from error
        options["ssl_context"] = context
    if settings.kafka_username is not None:
        options |= {
            "security_protocol": f"SASL_{options['security_protocol']}",
            "sasl_mechanism": settings.kafka_sasl_mechanism,
            "sasl_plain_username": settings.kafka_username,
            "sasl_plain_password": settings.kafka_password,
        }
    return options


@contextlib.asynccontextmanager
async def started(client: Any) -> AsyncIterator[Any]:
    try:
        await client.start()
        yield client
    finally:
        await stop(client)


async def stop(client: Any) -> None:
    """`stop()` waits for ever for a broker that is gone, and can leak a cancellation of its own."""
    polite = asyncio.ensure_future(client.stop())
    await asyncio.wait([polite], timeout=CLOSE_SECONDS)
    if polite.done() and not polite.cancelled() and not polite.exception():
        return
    polite.cancel()
    parts = (getattr(client, name, None) for name in ("_sender", "_fetcher", "_client", "client"))
    for part in filter(None, parts):
        await asyncio.gather(part.close(), return_exceptions=True)
