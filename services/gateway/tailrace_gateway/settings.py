"""The gateway's flags."""

import sys
from dataclasses import dataclass, replace
from typing import Literal, Self

from tailrace_shared.errors import StartupError
from tailrace_shared.settings import Settings, setting


@dataclass(frozen=True)
class LimitSettings(Settings):
    max_body_bytes: int = setting(16 << 20, "Size of a request or a job.", least=1024, size=True)
    max_json_depth: int = setting(64, "Nesting of a request or a schema.", least=4, most=120)
    max_json_objects: int = setting(
        131072, "Most objects and arrays in a request or a schema.", least=16
    )
    max_tokenize_bytes: int = setting(
        4 << 20,
        "Longest text that is tokenized or detokenized. Long texts take turns, so that no more "
        "than this is in progress for a model.",
        least=1024,
        size=True,
    )
    max_response_bytes: int = setting(
        256 << 20,
        "Largest answer that one call may ask for, estimated from its tokens and logprobs.",
        least=1024,
        size=True,
    )
    max_n: int = setting(128, "Samples of one prompt.", least=1)
    max_prompts: int = setting(2048, "Prompts in one request, times their samples.", least=1)
    max_stop_strings: int = setting(64, "Stop strings of a request; and bad words.", least=1)
    max_session_streams: int = setting(
        1024, "Open requests in one gRPC session or connection.", least=1
    )
    max_num_queued_reqs: int = setting(16384, "Open sequences in this gateway.", least=1)
    max_tenant_requests: int = setting(
        256,
        "With several keys: sequences that one key may have open in this gateway before its next "
        "call is refused, for each engine.",
        least=1,
    )


@dataclass(frozen=True)
class FrontendSettings(Settings):
    chat_template: str | None = setting(None, "A Jinja chat template, or a file that holds one.")
    seed: int | None = setting(None, "Seeds the seeds of requests that bring none.")
    enable_auto_tool_choice: bool = setting(False, "Accepted as in vLLM; it is always on.")
    tool_call_parser: Literal["hermes", "llama3_json", "mistral"] | None = setting(
        None, "How the model writes tool calls. Default: what its chat template shows."
    )
    reasoning_parser: Literal["qwen3", "deepseek_r1"] | None = setting(
        None, "Put <think> text in `reasoning`. The two are the same."
    )
    log_requests: bool = setting(True, "Log a line, without its text, as each request ends.")
    limits: LimitSettings = LimitSettings()

    def offline(self) -> Self:
        """For work that paces itself, and shows a progress bar in place of a log."""
        limits = replace(self.limits, max_num_queued_reqs=sys.maxsize)
        return replace(self, log_requests=False, limits=limits)


@dataclass(frozen=True)
class AccessSettings(Settings):
    host: str = setting("127.0.0.1", "Address to listen on.")
    api_key: tuple[str, ...] = setting((), "Keys that clients must send. Each is a tenant.")
    ssl_certfile: str | None = setting(None, "Serve TLS with this PEM certificate chain.")
    ssl_keyfile: str | None = setting(None, "Its private key, if not in the same file.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(
            key and key.isascii() and key.isprintable() and key == key.strip()
            for key in self.api_key
        ):
            raise StartupError("--api-key must be printable ASCII, and not empty")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise StartupError("--ssl-keyfile needs --ssl-certfile")


@dataclass(frozen=True)
class ClientSettings(Settings):
    client_timeout: float = setting(
        60.0,
        "Seconds to wait for a client that has stopped sending its request or reading its answer.",
        least=0.1,
        most=604800,
    )
    max_header_bytes: int = setting(
        64 << 10, "Largest size of an HTTP request's URL and headers.", least=1024, size=True
    )
    max_connections: int = setting(
        32768, "Most open connections on a port, and most open RPCs.", least=1, most=2**31 - 1
    )


@dataclass(frozen=True)
class ServerSettings(Settings):
    port: int = setting(8000, "HTTP port; 0 picks a free one.", least=0, most=65535)
    grpc_port: int | None = setting(None, "Also serve gRPC, on this port.", least=0, most=65535)
    shutdown_timeout: float = setting(
        30.0, "Seconds that open streams get to finish after SIGTERM.", least=0
    )
    max_buffered_bytes: int = setting(
        1 << 30,
        "Memory for the bodies, prompts and unsent answers of all HTTP and gRPC calls. One call "
        "may take half.",
        least=1 << 20,
        size=True,
    )


@dataclass(frozen=True)
class PipelineSettings(Settings):
    pipelines: bool = setting(True, "Run the jobs that producers write to Kafka.")
    jobs_topic: str | None = setting(None, "Where jobs are read. Default: PREFIX.jobs.")
    reply_topic_prefix: str | None = setting(
        None, "How a job's reply-topic header must begin. Default: PREFIX.results."
    )
    max_open_jobs: int = setting(
        256,
        "Most jobs that this gateway runs at once for each model. The rest wait in Kafka.",
        least=1,
    )
