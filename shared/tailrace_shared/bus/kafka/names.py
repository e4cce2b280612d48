"""The names of a deployment's topics."""

import hashlib
import re
from dataclasses import dataclass

LEGAL_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")
SHARED = "shared"


@dataclass(frozen=True)
class TopicNames:
    """An engines' consumer group is named as the topic that it reads."""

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
        return f"{self.prefix}.{'batch' if jobs else 'requests'}.{model_key}"

    def jobs_group(self, topic: str) -> str:
        return topic if topic == self.jobs else f"{self.jobs}.{topic}"

    def waiting(self, jobs_topic: str, model_name: str) -> str:
        """Not named by the model's key, so its jobs outlast a change of the checkpoint."""
        slug = re.sub(r"[^a-z0-9]+", "-", model_name.rpartition("/")[2].lower())[:40].strip("-")
        digest = hashlib.sha256(f"{jobs_topic} {model_name}".encode()).hexdigest()
        return f"{self.prefix}.waiting.{slug or 'model'}-{digest[:12]}"

    def replies(self, gateway_id: str, lease: int | str) -> str:
        return f"{self.prefix}.replies.{gateway_id}.{lease}"

    def kind(self, topic: str) -> str | None:
        """The part after the prefix, such as "replies". None for someone else's topic."""
        prefix, _, rest = topic.partition(".")
        ours = prefix == self.prefix and LEGAL_TOPIC.fullmatch(topic)
        return rest.partition(".")[0] if ours else None

    def gateway_of(self, topic: str) -> str | None:
        parts = topic.split(".")
        return parts[2] if self.kind(topic) == "replies" and len(parts) == 4 else None
