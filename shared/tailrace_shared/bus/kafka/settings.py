"""The flags of the Kafka bus."""

import re
from dataclasses import dataclass
from typing import Literal

from tailrace_shared.errors import StartupError
from tailrace_shared.settings import Settings, flag, setting

ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", re.ASCII)
# No dot is allowed. Dots separate the parts of a topic's name, so two deployments could collide.
NAME_PART = re.compile(r"[A-Za-z0-9_-]{1,80}")

SaslMechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"]
FLAGS_OF_ONE_MECHANISM = {
    "kafka_oauth_token_url": "OAUTHBEARER",
    "kafka_oauth_parameter": "OAUTHBEARER",
    "kafka_oauth_extension": "OAUTHBEARER",
    "kafka_aws_region": "AWS_MSK_IAM",
}


def check_name_part(name: str, value: str | None) -> None:
    if value is not None and not NAME_PART.fullmatch(value):
        raise StartupError(f"{flag(name)} must be 1 to 80 letters, digits, - or _, not {value!r}")


@dataclass(frozen=True)
class KafkaSettings(Settings):
    kafka: str | None = setting(None, "Kafka brokers, as a comma-separated list of HOST:PORT.")
    topic_prefix: str = setting("tailrace", "Prefix of the names of topics and consumer groups.")
    request_partitions: int = setting(
        16,
        "Partitions of a new requests topic. A model can use at most this many engines.",
        least=1,
    )
    replication_factor: int | None = setting(
        None, "Replicas of new topics. Default: 3, or the number of brokers if it is less.", least=1
    )
    kafka_max_message_bytes: int = setting(
        8 << 20,
        "max.message.bytes of new topics. The default is the most that managed services allow.",
        least=64 << 10,
        most=1 << 30,
        size=True,
    )
    kafka_session_timeout: float = setting(
        6.0,
        "Seconds without a heartbeat after which Kafka gives a service's work to the others.",
        least=1,
        most=300,
    )
    kafka_tls: bool = setting(
        False, "Connect to Kafka with TLS. Giving a CA or certificate file also turns it on."
    )
    kafka_ca_file: str | None = setting(
        None, "PEM file of the CA certificates to trust. Default: the system's."
    )
    kafka_cert_file: str | None = setting(
        None, "PEM file of the client certificate, for mutual TLS."
    )
    kafka_key_file: str | None = setting(
        None, "The client's private key, if it is not in --kafka-cert-file."
    )
    kafka_sasl_mechanism: SaslMechanism = setting(
        "PLAIN",
        "SASL mechanism with which --kafka-username logs in. AWS_MSK_IAM uses this machine's AWS "
        "credentials instead, and needs tailrace[msk].",
    )
    kafka_username: str | None = setting(
        None, "User name for logging in to Kafka with SASL. For OAUTHBEARER, the client id."
    )
    kafka_password: str | None = setting(
        None,
        "SASL password, or the OAuth client secret. Prefer the environment variable, which "
        "process lists do not show.",
    )
    kafka_oauth_token_url: str | None = setting(
        None, "For OAUTHBEARER, the URL that gives tokens for client credentials."
    )
    kafka_oauth_parameter: tuple[str, ...] = setting(
        (), "NAME=VALUE to add to the request for a token, such as scope=kafka. Repeatable."
    )
    kafka_oauth_extension: tuple[str, ...] = setting(
        (), "NAME=VALUE to send to the broker with a token, such as logicalCluster=ID. Repeatable."
    )
    kafka_aws_region: str | None = setting(None, "For AWS_MSK_IAM, the cluster's region.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_name_part("topic_prefix", self.topic_prefix)
        for address in self.brokers:
            match = ADDRESS.fullmatch(address)
            if not match or not 0 < int(match[2]) < 2**16:
                raise StartupError(f"--kafka takes HOST:PORT, not {address!r}")
        if (self.kafka_username is None) != (self.kafka_password is None):
            raise StartupError("give both --kafka-username and --kafka-password, or neither")
        if self.kafka_key_file and not self.kafka_cert_file:
            raise StartupError("--kafka-key-file needs --kafka-cert-file")
        self._check_login()

    def _check_login(self) -> None:
        mechanism = self.kafka_sasl_mechanism
        for name, its_mechanism in FLAGS_OF_ONE_MECHANISM.items():
            if getattr(self, name) and mechanism != its_mechanism:
                raise StartupError(f"{flag(name)} needs --kafka-sasl-mechanism {its_mechanism}")
        if mechanism == "AWS_MSK_IAM" and (self.kafka_username or not self.kafka_aws_region):
            raise StartupError("AWS_MSK_IAM needs --kafka-aws-region, and no --kafka-username")
        url = self.kafka_oauth_token_url or ""
        has_url = url.startswith(("http://", "https://"))
        if mechanism == "OAUTHBEARER" and not (has_url and self.kafka_username):
            raise StartupError(
                "OAUTHBEARER needs an http or https --kafka-oauth-token-url, the client id as "
                "--kafka-username, and its secret as --kafka-password"
            )
        self.pairs("kafka_oauth_parameter")
        self.pairs("kafka_oauth_extension")

    def pairs(self, name: str) -> dict[str, str]:
        """Parse a repeatable flag whose values are NAME=VALUE."""
        pairs = {}
        for text in getattr(self, name):
            key, _, value = text.partition("=")
            if not (key and value and text.isprintable()):
                raise StartupError(f"{flag(name)} takes NAME=VALUE, not {text!r}")
            pairs[key] = value
        return pairs

    @property
    def uses_tls(self) -> bool:
        has_files = bool(self.kafka_ca_file or self.kafka_cert_file)
        return self.kafka_tls or has_files or self.kafka_sasl_mechanism == "AWS_MSK_IAM"

    @property
    def brokers(self) -> list[str]:
        if self.kafka is None:
            return []
        return [address.strip() for address in self.kafka.split(",")]


@dataclass(frozen=True)
class ReplySettings(Settings):
    reply_topics: Literal["per-request", "shared"] = setting(
        "per-request",
        "Give each call its own reply topic, or share one among all calls, which is faster.",
    )
    max_reply_topics: int = setting(
        256,
        "Most per-request reply topics. When all are in use, calls use the shared topic.",
        least=1,
        most=10000,
    )
    gateway_id: str | None = setting(
        None, "Unique name of this gateway, used in its reply topics. Default: its host and port."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_name_part("gateway_id", self.gateway_id)

    @property
    def pool_size(self) -> int:
        return self.max_reply_topics if self.reply_topics == "per-request" else 0


@dataclass(frozen=True)
class IntakeSettings(Settings):
    """How an engine takes requests from Kafka."""

    read_ahead: int = setting(
        1024,
        "Most interactive requests that an engine holds, and most batch-priority ones. "
        "The rest wait in Kafka.",
        least=1,
    )
    look_ahead_bytes: int = setting(
        256 << 20,
        "Bytes of waiting requests that a full engine reads to find those of other tenants.",
        least=0,
        size=True,
    )
    handover_timeout: float = setting(
        30.0,
        "Seconds that a request which this engine cannot serve waits for an engine that can.",
        least=0,
    )
