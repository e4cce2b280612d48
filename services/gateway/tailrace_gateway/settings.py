"""The gateway's flags."""

import re
import sys
from dataclasses import dataclass, replace
from typing import Literal, Self

from pydantic import TypeAdapter, ValidationError
from yarl import URL

from tailrace_shared.errors import StartupError
from tailrace_shared.settings import MAX_LOGPROBS, Settings, flag, setting

ORIGIN = re.compile(r"\*|null|[a-z][\w+.-]*://[^\s/?#*]+")
DEFAULT_PORT = re.compile(r"^(http://.+):80$|^(https://.+):443$")
MAX_IMAGE_PIXELS = 89_000_000  # Pillow takes a larger image for an attack.

# frontend/formats/ describes each of these.
ToolCallParserName = Literal[
    "deepseek_v3",
    "deepseek_v31",
    "gemma4",
    "glm45",
    "glm47",
    "granite",
    "granite4",
    "hermes",
    "lfm2",
    "llama3_json",
    "llama4_json",
    "llama4_pythonic",
    "mistral",
    "nemotron_json",
    "olmo3",
    "openai",
    "phi4_mini_json",
    "pythonic",
    "qwen3_coder",
    "qwen3_xml",
]
ReasoningParserName = Literal[
    "deepseek_r1",
    "deepseek_v3",
    "gemma4",
    "glm45",
    "glm47",
    "granite",
    "mistral",
    "nemotron_v3",
    "none",
    "olmo3",
    "openai_gptoss",
    "qwen3",
]


@dataclass(frozen=True)
class LimitSettings(Settings):
    max_body_bytes: int = setting(
        16 << 20, "Largest body of a request, a job or a batch line.", least=1024, size=True
    )
    max_json_depth: int = setting(
        64, "Deepest nesting of the JSON in a request or a schema.", least=4, most=120
    )
    max_json_objects: int = setting(
        131072, "Most JSON objects and arrays in a request or a schema.", least=16
    )
    max_tokenize_bytes: int = setting(
        4 << 20,
        "Longest text that is tokenized or detokenized. Long texts also wait for each other, so "
        "that a model has at most this many bytes in progress.",
        least=1024,
        size=True,
    )
    max_response_bytes: int = setting(
        256 << 20,
        "Largest answer that a request may ask for, estimated from its tokens and logprobs.",
        least=1024,
        size=True,
    )
    max_n: int = setting(128, "Largest `n`, the number of samples of each prompt.", least=1)
    max_prompts: int = setting(
        2048, "Most sequences in one request: its prompts times `n`.", least=1
    )
    max_logprobs: int = setting(
        MAX_LOGPROBS,
        "Most log-probabilities that a request may ask for at each position.",
        least=0,
        most=MAX_LOGPROBS,
    )
    max_stop_strings: int = setting(
        64, "Most stop strings in a request, and also most bad words.", least=1
    )
    max_session_streams: int = setting(
        1024, "Most open requests in one gRPC session or connection.", least=1
    )
    max_num_queued_reqs: int = setting(
        16384, "Most sequences that are running or waiting through this gateway.", least=1
    )
    max_tenant_requests: int = setting(
        256,
        "Most sequences that one API key may have open in this gateway, for each engine of the "
        "model. It applies only if there are several keys.",
        least=1,
    )


@dataclass(frozen=True)
class MediaSettings(Settings):
    allowed_media_domains: tuple[str, ...] = setting(
        (), "Hosts from which the server fetches an image's http or https URL. Default: none."
    )
    allowed_local_media_path: str | None = setting(
        None, "Folder under which the server reads an image's file URL. Default: none."
    )
    max_image_bytes: int = setting(
        32 << 20, "Largest size of a prompt's image files together.", least=1024, size=True
    )
    max_image_pixels: int = setting(
        64_000_000,
        "Most pixels in an image. Images also wait for each other, so that a model has at most "
        "this many being decoded.",
        least=1024,
        most=MAX_IMAGE_PIXELS,
        size=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.hosts()

    def hosts(self) -> set[str]:
        """Return them as a parsed URL spells them."""
        hosts = set()
        for domain in self.allowed_media_domains:
            try:
                host = URL.build(scheme="http", host=domain.strip("[]")).raw_host
            except ValueError:
                host = None
            if not host or "*" in host:
                raise StartupError(
                    f"--allowed-media-domains: {domain!r} is not a host: give only a name or an "
                    "address, as in images.example"
                )
            hosts.add(host)
        return hosts


@dataclass(frozen=True)
class FrontendSettings(Settings):
    chat_template: str | None = setting(
        None, "A Jinja chat template, or a file that holds one. Default: the model's own."
    )
    default_chat_template_kwargs: str | None = setting(
        None,
        "Variables for the chat template that a request does not set, as JSON: "
        '{"enable_thinking": false}.',
        json=True,
    )
    chat_template_content_format: Literal["auto", "string", "openai"] = setting(
        "auto",
        "Whether the template gets a message's content as a string or as a list of parts (openai). "
        "auto tries the template out.",
    )
    exclude_tools_when_tool_choice_none: bool = setting(
        False, "Leave a chat's tools out of its prompt if its tool_choice is none."
    )
    return_tokens_as_token_ids: bool = setting(
        False, "Name tokens token_id:N in log-probabilities, unless a request says otherwise."
    )
    enable_force_include_usage: bool = setting(
        False, "Send the usage in every chunk of a chat's or a completion's stream."
    )
    seed: int | None = setting(None, "Random seed for requests that do not set their own.")
    enable_auto_tool_choice: bool = setting(
        False, "Accepted for compatibility with vLLM. Automatic tool choice is always on."
    )
    tool_call_parser: ToolCallParserName | None = setting(
        None, "Format in which the model writes tool calls. Default: found from the checkpoint."
    )
    reasoning_parser: ReasoningParserName | None = setting(
        None,
        "Format in which the model writes its thoughts, which go to the `reasoning` field. With "
        "none, they stay in the text. Default: found from the checkpoint.",
    )
    log_requests: bool = setting(
        True, "Log one line when each request ends. It never holds a prompt or an answer."
    )
    limits: LimitSettings = LimitSettings()
    media: MediaSettings = MediaSettings()

    def offline(self) -> Self:
        """For `LLM` and `run-batch`, which limit their open requests and show a progress bar."""
        limits = replace(self.limits, max_num_queued_reqs=sys.maxsize)
        return replace(self, log_requests=False, limits=limits)


@dataclass(frozen=True)
class AccessSettings(Settings):
    host: str = setting("127.0.0.1", "Address to listen on.")
    api_key: tuple[str, ...] = setting(
        (),
        "API keys, of which a client must send one. Each key has its own prefix cache and an equal "
        "share of the engines.",
    )
    api_key_name: tuple[str, ...] = setting(
        (), "Names for the API keys, in the same order. Logs show them."
    )
    ssl_certfile: str | None = setting(
        None, "Serve HTTP and gRPC over TLS, with the certificate chain in this PEM file."
    )
    ssl_keyfile: str | None = setting(
        None, "PEM file with the private key, if it is not in --ssl-certfile."
    )
    ssl_ca_certs: str | None = setting(
        None, "PEM file of the CAs that clients' certificates must come from."
    )
    ssl_cert_reqs: int = setting(
        0,
        "Whether a client needs a certificate: 0 is no, 1 checks one if it is given, 2 is yes.",
        least=0,
        most=2,
    )
    ssl_ciphers: str | None = setting(
        None, "OpenSSL's list of the ciphers that HTTP may use with TLS 1.2."
    )
    allow_runtime_lora_updating: bool = setting(
        False,
        "Let every client load and unload adapters, from this machine's folders and the hub. "
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 does the same.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in self.api_key:
            if not (key and key.isascii() and key.isprintable() and key == key.strip()):
                raise StartupError(
                    "--api-key must be printable ASCII, not empty, and with no space at either end"
                )
        for name in "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers":
            if getattr(self, name) and not self.ssl_certfile:
                raise StartupError(f"{flag(name)} needs --ssl-certfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs")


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
        32768,
        "Most open connections on each port, and also most open gRPC calls.",
        least=1,
        most=2**31 - 1,
    )


@dataclass(frozen=True)
class ServerSettings(Settings):
    port: int = setting(8000, "HTTP port. 0 picks a free one.", least=0, most=65535)
    grpc_port: int | None = setting(
        None, "Also serve gRPC, on this port. 0 picks a free one.", least=0, most=65535
    )
    shutdown_timeout: float = setting(
        30.0, "Seconds that open streams get to finish after SIGTERM.", least=0
    )
    max_buffered_bytes: int = setting(
        1 << 30,
        "Memory for the bodies, prompts and unsent answers of all HTTP and gRPC requests. One "
        "request may use at most half of it.",
        least=1 << 20,
        size=True,
    )
    allowed_origins: str | None = setting(
        None,
        'Origins of the web pages that may use the server, as a JSON list: ["https://a.example"]. '
        '["*"] allows all. Default: pages on loopback.',
    )
    allowed_methods: str = setting(
        '["*"]', "HTTP methods that those pages may use, as a JSON list."
    )
    allowed_headers: str = setting('["*"]', "Headers that those pages may send, as a JSON list.")
    allow_credentials: bool = setting(False, "Let those pages send cookies and certificates.")
    root_path: str = setting("", "Path under which a proxy serves this gateway, such as /llm.")
    console: bool = setting(True, "Serve a page at / for chatting and for watching the engines.")
    disable_fastapi_docs: bool = setting(False, "Do not serve /openapi.json.")
    disable_access_log_for_endpoints: str = setting(
        "", "Paths whose successful requests are not logged, with commas between them."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.origins()
        self.json_list("allowed_methods")
        self.json_list("allowed_headers")
        if self.root_path and not self.root_path.startswith("/"):
            raise StartupError("--root-path must begin with a slash")

    def json_list(self, name: str, example: str = "*") -> list[str]:
        text = getattr(self, name)
        try:
            return TypeAdapter(list[str]).validate_json(text)
        except ValidationError:
            raise StartupError(
                f"""{flag(name)} takes a JSON list, such as '["{example}"]', not {text!r}"""
            ) from None

    def origins(self) -> list[str] | None:
        """Return them as a browser spells them."""
        if self.allowed_origins is None:
            return None
        given = self.json_list("allowed_origins", "https://a.example")
        origins = [origin.strip().lower().removesuffix("/") for origin in given]
        for origin in origins:
            if not ORIGIN.fullmatch(origin):
                raise StartupError(
                    f"--allowed-origins: {origin!r} is not an origin: give only a scheme, a host "
                    "and any port, as in https://a.example:8443"
                )
        return [DEFAULT_PORT.sub(r"\1\2", origin) for origin in origins]


@dataclass(frozen=True)
class RegistrySettings(Settings):
    schema_registry_url: str | None = setting(
        None, "URL of the Schema Registry, for pipelines with Avro, Protobuf or JSON Schema."
    )
    schema_registry_username: str | None = setting(None, "User name or API key for the registry.")
    schema_registry_password: str | None = setting(
        None, "Its password. Prefer the environment variable, which process lists do not show."
    )
    schema_registry_ca_file: str | None = setting(
        None, "PEM file of the CA certificates to trust for the registry."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        url = self.schema_registry_url
        if url is not None and not url.startswith(("http://", "https://")):
            raise StartupError("--schema-registry-url must begin with http:// or https://")
        if (self.schema_registry_username is None) != (self.schema_registry_password is None):
            raise StartupError(
                "give both --schema-registry-username and --schema-registry-password, or neither"
            )
        for name in "schema_registry_username", "schema_registry_ca_file":
            if getattr(self, name) and not url:
                raise StartupError(f"{flag(name)} needs --schema-registry-url")


@dataclass(frozen=True)
class PipelineSettings(Settings):
    pipeline: tuple[str, ...] = setting(
        (), "YAML file of a pipeline, which answers each record of a topic. Repeat it for several."
    )
    exactly_once: bool = setting(
        False,
        "Store the results of pipelines and jobs in Kafka's transactions, so that a read_committed "
        "reader sees each one once. Give it to every gateway, or to none.",
    )
    pipelines: bool = setting(
        True, "Answer jobs: the requests that other programs write to the jobs topic in Kafka."
    )
    jobs_topic: str | None = setting(
        None, "Topic that jobs are read from. Default: PREFIX.jobs, where PREFIX is --topic-prefix."
    )
    reply_topic_prefix: str | None = setting(
        None,
        "A job may name the topic for its result in a reply-topic header. That name must begin "
        "with this. Default: PREFIX.results.",
    )
    max_open_jobs: int = setting(
        256,
        "Most jobs that this gateway runs at once for each model, and most records for each "
        "pipeline. The rest wait in Kafka.",
        least=1,
    )
    registry: RegistrySettings = RegistrySettings()
