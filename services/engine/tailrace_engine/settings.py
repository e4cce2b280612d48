"""The engine's flags."""

from dataclasses import dataclass
from typing import Literal

from tailrace_shared.settings import Settings, setting

Dtype = Literal["auto", "float32", "float", "float16", "half", "bfloat16"]


@dataclass(frozen=True)
class EngineSettings(Settings):
    max_model_len: int | None = setting(
        None,
        "Most tokens of prompt and output. Default: the model's, or all that the KV pool holds.",
        least=2,
        size=True,
    )
    max_num_seqs: int = setting(128, "Most requests in a step.", least=1)
    max_num_batched_tokens: int = setting(256, "Most tokens in a step.", least=1, size=True)
    enable_chunked_prefill: bool = setting(True, "Split long prompts across steps.")
    enable_prefix_caching: bool = setting(True, "Reuse the KV blocks of shared prefixes.")
    scheduling_policy: Literal["priority", "fcfs"] = setting(
        "priority", "fcfs ignores requests' priorities."
    )
    block_size: int = setting(16, "Tokens in a KV block.", least=1)
    kv_cache_memory_bytes: int | None = setting(
        None, "Size of the KV pool. Default: a quarter of the memory available.", least=1, size=True
    )
    kv_cache_dtype: Dtype = setting("auto", "Type of the KV cache; auto is float16.")
    dtype: Dtype = setting("auto", "Type of the weights; auto keeps the checkpoint's.")
    backend: Literal["auto", "cpu", "reference"] = setting(
        "auto", "cpu is the native kernels, reference is plain torch."
    )
    threads: int | None = setting(None, "Compute threads. Default: the cores available.", least=1)
    enforce_eager: bool = setting(False, "Call each op from Python instead of replaying them.")
    generation_config: str = setting(
        "auto", "Source of sampling defaults: auto (the model's), vllm (none) or a folder."
    )
    step_timeout: float = setting(
        120.0, "Seconds without a finished step before the core is restarted.", least=0.1
    )
