"""The flags of the Kafka bus."""

import re
from dataclasses import dataclass
from typing import Literal

from tailrace_shared.errors import StartupError
from tailrace_shared.settings import Settings, flag, setting

ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", re.ASCII)
# No dots, which part a topic's name: one deployment's names can then never be another's.
NAME_PART = re.compile(r"[A-Za-z0-9_-]{1,80}")


def check_name_part(name: str, value: str | None) -> None:
    if value is not None and not NAME_PART.fullmatch(value):
        raise StartupError(f"{flag(name)} must be 1 to 80 letters, digits, - or _, not {value!r}")


@dataclass(frozen=True)
class KafkaSettings(Settings):
    kafka: str | None = setting(None, "Brokers, as HOST:PORT with commas between them.")
    topic_prefix: str = setting("tailrace", "Starts the names of topics and consumer groups.")
    request_partitions: int = setting(
        16, "Partitions of a new requests topic: the most engines that a model can use.", least=1
    )
    replication_factor: int | None = setting(
        None, "Replicas of new topics. Default: 3, or as many as there are brokers.", least=1
    )
    kafka_max_message_bytes: int = setting(
        8 << 20,
        "max.message.bytes of new topics. The default is the most that managed services allow.",
        least=64 << 10,
        most=1 << 30,
        size=True,
    )
    kafka_session_timeout: float = setting(
        6.0, "Seconds of silence after which a service's work goes to others.", least=1, most=300
    )
    kafka_tls: bool = setting(False, "Use TLS. Naming a certificate file does too.")
    kafka_ca_file: str | None = setting(None, "CA certificates in PEM. Default: the system's.")
    kafka_cert_file: str | None = setting(None, "Client certificate in PEM, for mutual TLS.")
    kafka_key_file: str | None = setting(None, "Its private key, if not in the same file.")
    kafka_sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = setting(
        "PLAIN", "How --kafka-username logs in."
    )
    kafka_username: str | None = setting(None, "Log in with SASL.")
    kafka_password: str | None = setting(None, "Best given in the environment.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_name_part("topic_prefix", self.topic_prefix)
        for address in self.brokers:
            if not (match := ADDRESS.fullmatch(address)) or not 0 < int(match[2]) < 2**16:
                raise StartupError(f"--kafka takes HOST:PORT, not {address!r}")
        if (self.kafka_username is None) != (self.kafka_password is None):
            raise StartupError("give both --kafka-username and --kafka-password, or neither")
        if self.kafka_key_file and not self.kafka_cert_file:
            raise StartupError("--kafka-key-file needs --kafka-cert-file")

    @property
    def brokers(self) -> list[str]:
        return [] if self.kafka is None else [each.strip() for each in self.kafka.split(",")]


@dataclass(frozen=True)
class ReplySettings(Settings):
    reply_topics: Literal["per-request", "shared"] = setting(
        "per-request", "A topic for each call, or one for the gateway, which is faster."
    )
    max_reply_topics: int = setting(
        256, "Size of the pool; calls past it use the shared topic.", least=1, most=10000
    )
    gateway_id: str | None = setting(
        None, "Names this gateway's reply topics. Default: its host name and port."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_name_part("gateway_id", self.gateway_id)

    @property
    def pool_size(self) -> int:
        return self.max_reply_topics if self.reply_topics == "per-request" else 0


@dataclass(frozen=True)
class IntakeSettings(Settings):
    read_ahead: int = setting(
        1024, "Most requests, and most jobs, that an engine holds. The rest wait in Kafka.", least=1
    )
    look_ahead_bytes: int = setting(
        256 << 20,
        "Size of the waiting requests that a full engine reads, to find those of other tenants.",
        least=0,
        size=True,
    )
    handover_timeout: float = setting(
        30.0,
        "Seconds that a request which this engine cannot serve waits for an engine that can.",
        least=0,
    )
