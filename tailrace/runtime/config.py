"""The settings that each service is made of."""

from dataclasses import dataclass
from typing import Literal

from tailrace_engine.settings import Dtype, KvDtype
from tailrace_gateway.settings import (
    AccessSettings,
    ClientSettings,
    FrontendSettings,
    PipelineSettings,
    ServerSettings,
)
from tailrace_shared.bus.kafka.settings import KafkaSettings, ReplySettings
from tailrace_shared.settings import (
    LifetimeSettings,
    ModelSettings,
    Settings,
    TelemetrySettings,
    setting,
)


@dataclass(frozen=True)
class CommonConfig(Settings):
    source: ModelSettings
    lifetime: LifetimeSettings
    kafka: KafkaSettings


@dataclass(frozen=True)
class ServiceConfig(CommonConfig):
    access: AccessSettings
    clients: ClientSettings
    telemetry: TelemetrySettings


@dataclass(frozen=True)
class GatewayConfig(Settings):
    server: ServerSettings
    frontend: FrontendSettings
    replies: ReplySettings
    pipelines: PipelineSettings


@dataclass(frozen=True)
class PlanSettings(Settings):
    length: int = setting(2048, "Tokens of a request, prompt and output.", least=1, size=True)
    dtype: Dtype = setting("auto", "Type of the weights; auto is the checkpoint's.")
    kv_cache_dtype: KvDtype = setting("auto", "Type of the KV cache; auto has 16 bits.")
    quantization: Literal["int8", "int4"] | None = setting(None, "As for serve.")
    block_size: int = setting(16, "Tokens in a KV block.", least=1)


@dataclass(frozen=True)
class ChatSettings(Settings):
    url: str = setting("http://127.0.0.1:8000/v1", "The server's API.")
    model: str | None = setting(None, "Default: the first that the server lists.")
    api_key: str | None = setting(None, "If the server asks for one.")
    system_prompt: str | None = setting(None, "Opens the conversation.")
