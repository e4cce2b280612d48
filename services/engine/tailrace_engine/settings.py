"""The engine's flags."""

import contextlib
import json
from dataclasses import dataclass
from typing import Literal

from tailrace_engine.speculation.ngram import SpeculativeConfig
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import Settings, setting

Dtype = Literal["auto", "float32", "float", "float16", "half", "bfloat16"]
KvDtype = Literal["auto", "float32", "float16", "bfloat16", "fp8", "fp8_e4m3"]
BITS = {"int8": 8, "int4": 4}


@dataclass(frozen=True)
class EngineSettings(Settings):
    max_model_len: int | None = setting(
        None,
        "Most tokens of prompt and output. Default: the model's, or all that the KV pool holds.",
        least=2,
        size=True,
    )
    max_num_seqs: int = setting(256, "Most requests in a step.", least=1)
    max_num_batched_tokens: int | None = setting(
        None, "Most tokens in a step. Default: 256 on a CPU, 4096 on a GPU.", least=1, size=True
    )
    enable_chunked_prefill: bool = setting(True, "Split long prompts across steps.")
    enable_prefix_caching: bool = setting(True, "Reuse the KV blocks of shared prefixes.")
    scheduling_policy: Literal["priority", "fcfs"] = setting(
        "priority", "fcfs ignores requests' priorities."
    )
    block_size: int = setting(16, "Tokens in a KV block.", least=1)
    kv_cache_memory_bytes: int | None = setting(
        None,
        "Size of the KV pool. Default on a CPU: a quarter of the memory available.",
        least=1,
        size=True,
    )
    gpu_memory_utilization: float = setting(
        0.9, "Share of each GPU's memory to use; the KV pool gets what is left.", least=0.01, most=1
    )
    kv_cache_dtype: KvDtype = setting(
        "auto", "Type of the KV cache; auto is float16 on a CPU and the weights' on a GPU."
    )
    dtype: Dtype = setting(
        "auto", "Type of the weights; auto is the checkpoint's, 16-bit on a GPU."
    )
    quantization: str | None = setting(None, "int8 or int4: round the weights as they load.")
    backend: Literal["auto", "triton", "cpu", "reference"] = setting(
        "auto", "triton needs a GPU, cpu is the native kernels, reference is plain torch."
    )
    tensor_parallel_size: int = setting(1, "Split the model across so many GPUs.", least=1)
    deterministic: bool = setting(
        False, "On a GPU, make a request's tokens independent of its batch, as they are on a CPU."
    )
    speculative_config: str | None = setting(
        None, 'Guess tokens from earlier text: {"method": "ngram", "num_speculative_tokens": 5}.'
    )
    enable_lora: bool = setting(False, "Accepted as in vLLM; --lora-modules alone is enough.")
    lora_modules: tuple[str, ...] = setting((), "PEFT adapters, each as NAME=PATH.")
    threads: int | None = setting(None, "Compute threads. Default: the cores available.", least=1)
    enforce_eager: bool = setting(False, "Call each op from Python: no CUDA graphs, no replay.")
    generation_config: str = setting(
        "auto", "Source of sampling defaults: auto (the model's), vllm (none) or a folder."
    )
    step_timeout: float = setting(
        120.0, "Seconds without a finished step before the core is restarted.", least=0.1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantization is not None and self.quantization not in BITS:
            raise StartupError(
                f"--quantization {self.quantization} is not supported: use int8 or int4"
            )
        if self.speculative_config:
            SpeculativeConfig.parse(self.speculative_config)
        if len(self.adapters) < len(self.lora_modules):
            raise StartupError("--lora-modules: each adapter needs a name of its own")

    @property
    def adapters(self) -> dict[str, str]:
        """Each adapter's folder or hub name, by its name."""
        return dict(map(parse_adapter, self.lora_modules))


def parse_adapter(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    with contextlib.suppress(ValueError, TypeError, KeyError):
        name, path = (str(json.loads(text)[key]) for key in ("name", "path"))
    if not (name and path):
        raise StartupError(f"--lora-modules takes NAME=PATH, not {text!r}")
    return name, path
