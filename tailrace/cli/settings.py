"""The flags of `tailrace plan` and `tailrace chat`."""

from dataclasses import dataclass
from typing import Literal

from tailrace_engine.settings import Dtype, KvDtype
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import Settings, setting


@dataclass(frozen=True)
class PlanSettings(Settings):
    length: int = setting(
        2048, "Tokens in each request, counting its prompt and its output.", least=1, size=True
    )
    dtype: Dtype = setting("auto", "Data type of the weights. auto uses the checkpoint's.")
    kv_cache_dtype: KvDtype = setting("auto", "Data type of the KV cache. auto uses 16 bits.")
    quantization: Literal["int8", "int4", "fp8"] | None = setting(
        None, "Size the weights as if `serve` quantized them this way."
    )
    block_size: int = setting(16, "Tokens in each block of the KV cache.", least=1)


@dataclass(frozen=True)
class ChatSettings(Settings):
    url: str = setting("http://127.0.0.1:8000/v1", "Base URL of the server's OpenAI API.")
    model: str | None = setting(None, "Model to talk to. Default: the first that the server lists.")
    api_key: str | None = setting(None, "API key to send, if the server needs one.")
    system_prompt: str | None = setting(None, "System message that opens the conversation.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.url.lower().startswith(("http://", "https://")):
            address = self.url.rpartition("://")[2]
            raise StartupError(f"--url must begin with http:// or https://, as in http://{address}")
