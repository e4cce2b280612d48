"""The names of a deployment's topics and consumer groups."""

import hashlib
import re
from dataclasses import dataclass

from tailrace_shared.slugs import slug_with_digest

LEGAL_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")
SHARED = "shared"  # ends the name of the reply topic that many calls use at once
INTERNAL_KINDS = "batch", "control", "replies", "requests", "waiting"


@dataclass(frozen=True)
class TopicNames:
    """The engines' consumer groups have the same names as the topics that they read."""

    prefix: str

    @property
    def control(self) -> str:
        return f"{self.prefix}.control"

    @property
    def jobs(self) -> str:
        return f"{self.prefix}.jobs"

    @property
    def results(self) -> str:
        return f"{self.prefix}.results"

    @property
    def dead_letters(self) -> str:
        return f"{self.prefix}.dead-letters"

    def requests(self, model_key: str, *, jobs: bool = False) -> str:
        """The topic of a model's interactive requests or, with `jobs`, its batch-priority ones."""
        kind = "batch" if jobs else "requests"
        return f"{self.prefix}.{kind}.{model_key}"

    def jobs_group(self, topic: str) -> str:
        """The consumer group in which gateways read a topic of jobs."""
        return topic if topic == self.jobs else f"{self.jobs}.{topic}"

    def pipeline_group(self, name: str) -> str:
        """The consumer group in which gateways read a pipeline's input."""
        return f"{self.prefix}.pipeline.{name}"

    def waiting(self, jobs_topic: str, model_name: str) -> str:
        """The topic where a model's jobs wait while they cannot run.

        It is named for the model's name and not its key, so the jobs outlast a new checkpoint.
        """
        digest = hashlib.sha256(f"{jobs_topic} {model_name}".encode())
        slug = slug_with_digest(model_name.rpartition("/")[2], hex_digest=digest.hexdigest())
        return f"{self.prefix}.waiting.{slug}"

    def replies(self, gateway_id: str, suffix: int | str) -> str:
        """`suffix` is an index in the gateway's pool of reply topics, or SHARED."""
        return f"{self.prefix}.replies.{gateway_id}.{suffix}"

    def kind(self, topic: str) -> str | None:
        """The part after the prefix, such as "replies". None if the topic is not one of ours."""
        prefix, _, rest = topic.partition(".")
        if prefix != self.prefix or not LEGAL_TOPIC.fullmatch(topic):
            return None
        return rest.partition(".")[0]

    def is_internal(self, topic: str) -> bool:
        """Whether only Tailrace's services, or Kafka itself, have business with the topic."""
        return self.kind(topic) in INTERNAL_KINDS or topic.startswith("__")

    def gateway_of(self, topic: str) -> str | None:
        """The id of the gateway that owns a reply topic. None for any other topic."""
        parts = topic.split(".")
        if self.kind(topic) == "replies" and len(parts) == 4:
            return parts[2]
        return None
