"""The settings that each service is made of."""

from dataclasses import dataclass

from tailrace_gateway.settings import FrontendSettings, PipelineSettings, ServerSettings
from tailrace_shared.bus.kafka.settings import KafkaSettings, ReplySettings
from tailrace_shared.settings import LifetimeSettings, ModelSettings, Settings


@dataclass(frozen=True)
class CommonConfig(Settings):
    source: ModelSettings
    lifetime: LifetimeSettings
    kafka: KafkaSettings


@dataclass(frozen=True)
class GatewayConfig(Settings):
    server: ServerSettings
    frontend: FrontendSettings
    replies: ReplySettings
    pipelines: PipelineSettings
