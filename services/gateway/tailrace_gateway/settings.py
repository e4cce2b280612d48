"""The gateway's flags."""

from dataclasses import dataclass

from tailrace_shared.settings import Settings, setting


@dataclass(frozen=True)
class FrontendSettings(Settings):
    chat_template: str | None = setting(None, "A Jinja chat template, or a file that holds one.")
    seed: int | None = setting(None, "Seeds the seeds of requests that bring none.")
    max_request_time: float = setting(
        3600.0, "Seconds after which a request fails, waiting included.", least=0.1, most=604800
    )


@dataclass(frozen=True)
class ServerSettings(Settings):
    host: str = setting("127.0.0.1", "Address to listen on.")
    port: int = setting(8000, "HTTP port; 0 picks a free one.", least=0, most=65535)
    shutdown_timeout: float = setting(
        30.0, "Seconds that open streams get to finish after SIGTERM.", least=0
    )
