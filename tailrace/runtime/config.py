"""Groups of settings. A command that takes a group has a flag for every setting in it."""

from dataclasses import dataclass

from tailrace_gateway.settings import (
    AccessSettings,
    ClientSettings,
    FrontendSettings,
    PipelineSettings,
    ServerSettings,
)
from tailrace_shared.bus.kafka.settings import KafkaSettings, ReplySettings
from tailrace_shared.settings import LifetimeSettings, ModelSettings, Settings, TelemetrySettings


@dataclass(frozen=True)
class DeploymentConfig(Settings):
    """What decides the names and the retention of a deployment's topics."""

    model: ModelSettings
    lifetime: LifetimeSettings
    kafka: KafkaSettings


@dataclass(frozen=True)
class ServiceConfig(DeploymentConfig):
    """What gateways and engines both take."""

    access: AccessSettings
    clients: ClientSettings
    telemetry: TelemetrySettings


@dataclass(frozen=True)
class GatewayConfig(Settings):
    """What only a gateway takes."""

    server: ServerSettings
    frontend: FrontendSettings
    replies: ReplySettings
    pipelines: PipelineSettings
