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
from aiokafka.errors import KafkaError

from tailrace_shared.bus.kafka.client import compat
from tailrace_shared.bus.kafka.client.oauth import token_provider
from tailrace_shared.bus.kafka.client.timeout import loop_timeout
from tailrace_shared.bus.kafka.names import TopicNames
from tailrace_shared.bus.kafka.settings import KafkaSettings
from tailrace_shared.errors import StartupError, first_line

T = TypeVar("T")
log = structlog.get_logger()

MAX_RECORD_BYTES = 1 << 30  # so high that each topic's own limit is the one that applies
PROBE_SECONDS = 2
CLOSE_SECONDS = 2
RETRY_SECONDS = 0.25
MAX_IDLE_MS = 180_000  # Azure drops a connection that is idle for 240 s, and tells neither end


class TopicError(Exception):
    """A topic cannot be used for now. The message says why."""


# The errors that may go away on a retry. OSError includes timeouts.
TRANSIENT = (KafkaError, OSError, TopicError)


class Connection:
    """One service's way to Kafka. It holds no socket: each client that it makes has its own."""

    def __init__(self, settings: KafkaSettings) -> None:
        if not settings.kafka:
            raise StartupError("name the brokers with --kafka HOST:PORT")
        self.settings = settings
        self.names = TopicNames(settings.topic_prefix)
        self.problem: str | None = None  # the cause of the last failure, until Kafka works again
        self.dead_letters = 0  # how many this service has written
        self.losses = 0  # how often Kafka has lost records
        self.brokers = settings.brokers  # `Topics.ensure` adds the cluster's other brokers
        self._security = security_options(settings)
        # A broker may hold a request to join a group for a whole session timeout.
        self._timeout_ms = round(max(10, settings.kafka_session_timeout + 4) * 1000)
        # aiokafka logs every retry without its cause. `report` logs the cause, once.
        logging.getLogger("aiokafka").setLevel(logging.CRITICAL)

    def consumer(self, **options: Any) -> contextlib.AbstractAsyncContextManager[Any]:
        # aiokafka's own defaults for these two would lose requests.
        defaults = {"enable_auto_commit": False, "auto_offset_reset": "earliest"}
        return started(AIOKafkaConsumer(**self._options(), **(defaults | options)))

    def producer(self, *, idempotent: bool, transactional_id: str | None = None) -> Any:
        return AIOKafkaProducer(
            **self._options(),
            acks="all",
            enable_idempotence=idempotent,
            transactional_id=transactional_id,
            max_request_size=MAX_RECORD_BYTES,
        )

    @contextlib.asynccontextmanager
    async def admin(self) -> AsyncIterator[Any]:
        """An admin client never refreshes its list of brokers, so make a new one after an error."""
        client = AIOKafkaAdminClient(**self._options())
        try:
            await client.start()
            yield client
        finally:
            await client.close()

    async def keep_trying(self, action: Callable[[], Awaitable[T]]) -> T:
        """Repeat `action` until it raises no transient error, and report each one."""
        while True:
            try:
                return await action()
            except TRANSIENT as error:
                await self.report(error)
                await asyncio.sleep(RETRY_SECONDS)

    async def explain(self, error: BaseException) -> str:
        """The cause of an error, in words for an operator."""
        if isinstance(error, TopicError):
            return str(error)
        return await self.diagnose() or f"Kafka failed: {first_line(error)}"

    async def report(self, error: BaseException) -> str:
        """Return the cause of an error, and log it unless it is the same as the last one."""
        problem = await self.explain(error)
        if problem != self.problem:
            log.warning("trouble with Kafka", cause=problem)
        self.problem = problem
        return problem

    def report_loss(self, topic: str, cause: str, **details: int) -> None:
        self.losses += 1
        log.error("Kafka lost records", topic=topic, cause=cause, **details)

    def report_recovery(self) -> None:
        if self.problem:
            log.info("Kafka works again")
        self.problem = None

    async def diagnose(self) -> str | None:
        """Why no broker accepts a connection, or None if one does."""
        causes = await asyncio.gather(*map(self._probe, self.brokers))
        if all(causes):
            return f"Kafka at {self.settings.kafka} is unreachable: {causes[0]}"
        return None

    async def _probe(self, address: str) -> str | None:
        host, _, port = address.rpartition(":")
        try:
            async with loop_timeout(PROBE_SECONDS):
                await compat.try_to_connect(host.strip("[]"), int(port), self._security)
        except TimeoutError:
            return f"no answer in {PROBE_SECONDS} s"
        except ConnectionRefusedError:
            return "connection refused"
        except (KafkaError, ConnectionResetError) as error:
            return f"{first_line(error)} (check the TLS and SASL flags)"
        except (OSError, ValueError) as error:
            return first_line(error)
        return None

    def _options(self) -> dict[str, Any]:
        return {
            "bootstrap_servers": self.brokers,
            "client_id": "tailrace",
            "request_timeout_ms": self._timeout_ms,
            "retry_backoff_ms": 50,
            "connections_max_idle_ms": MAX_IDLE_MS,
            **self._security,
        }


def security_options(settings: KafkaSettings) -> dict[str, Any]:
    tls = settings.uses_tls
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
    provider = token_provider(settings)
    if provider:
        options |= {
            "security_protocol": f"SASL_{options['security_protocol']}",
            "sasl_mechanism": "OAUTHBEARER",
            "sasl_oauth_token_provider": provider,
        }
    elif settings.kafka_username is not None:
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
    """Stop a consumer or a producer, by force if it does not stop by itself.

    Its own `stop` waits forever for a broker that is gone, and can raise a stray CancelledError.
    """
    stopping = asyncio.ensure_future(client.stop())
    await asyncio.wait([stopping], timeout=CLOSE_SECONDS)
    if stopping.done() and not stopping.cancelled() and not stopping.exception():
        return
    stopping.cancel()
    await compat.force_close(client)
