"""The gateway's flags."""

from dataclasses import dataclass

from tailrace_shared.settings import Settings, setting


@dataclass(frozen=True)
class FrontendSettings(Settings):
    chat_template: str | None = setting(None, "A Jinja chat template, or a file that holds one.")
    seed: int | None = setting(None, "Seeds the seeds of requests that bring none.")


@dataclass(frozen=True)
class ServerSettings(Settings):
    host: str = setting("127.0.0.1", "Address to listen on.")
    port: int = setting(8000, "HTTP port; 0 picks a free one.", least=0, most=65535)
    grpc_port: int | None = setting(None, "Also serve gRPC, on this port.", least=0, most=65535)
    shutdown_timeout: float = setting(
        30.0, "Seconds that open streams get to finish after SIGTERM.", least=0
    )


@dataclass(frozen=True)
class PipelineSettings(Settings):
    pipelines: bool = setting(True, "Run the jobs that producers write to Kafka.")
    jobs_topic: str | None = setting(None, "Where jobs are read. Default: PREFIX.jobs.")
    reply_topic_prefix: str | None = setting(
        None, "How a job's reply-topic header must begin. Default: PREFIX.results."
    )
    max_open_jobs: int = setting(
        256, "Most jobs that this gateway runs at once. The rest wait in Kafka.", least=1
    )
