"""The engine's flags."""

import json
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tailrace_engine.speculative_config import SpeculativeConfig
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import Settings, setting

Dtype = Literal["auto", "float32", "float", "float16", "half", "bfloat16"]
KvDtype = Literal["auto", "float32", "float16", "bfloat16", "fp8", "fp8_e4m3"]
# The values of --quantization that round a plain checkpoint as it loads.
ROUNDING_METHODS: dict[str, Literal["int8", "int4", "fp8"]] = {
    "int8": "int8",
    "int4": "int4",
    "fp8": "fp8",
}
# vLLM's names for kinds of quantized checkpoints, with the `quant_method`s that each fits.
CHECKPOINT_METHODS = {
    "auto-round": ("auto-round",),
    "awq": ("awq",),
    "awq_marlin": ("awq",),
    "compressed-tensors": ("compressed-tensors",),
    "fbgemm_fp8": ("fbgemm_fp8",),
    "fp8": ("fp8",),
    "gguf": ("gguf",),
    "gptq": ("gptq",),
    "gptq_bitblas": ("gptq",),
    "gptq_marlin": ("gptq",),
    "modelopt": ("modelopt",),
    "modelopt_fp4": ("modelopt",),
    "modelopt_mixed": ("modelopt",),
    "moe_wna16": ("awq", "gptq"),
    "mxfp4": ("mxfp4",),
}


class MemoryShare(NamedTuple):
    """How an engine shares the machine with the other engines of one command."""

    has_neighbours: bool = False
    num_pools: int = 1  # Each model that generates has a KV pool, and all have the same size.
    # These are of the models that are loaded after this one.
    num_later_pools: int = 0
    later_weight_bytes: int = 0
    replica: int = 0  # which of the model's --data-parallel-size engines this is


ALL_MEMORY = MemoryShare()


@dataclass(frozen=True)
class EngineSettings(Settings):
    max_model_len: int | None = setting(
        None,
        "Maximum length of a request's prompt and output together, in tokens. The default is the "
        "model's context, or what the KV pool holds if that is less.",
        least=2,
        size=True,
        auto=True,
    )
    max_num_seqs: int = setting(256, "Maximum number of requests that run at once.", least=1)
    max_num_batched_tokens: int | None = setting(
        None,
        "Maximum number of tokens that one step computes. The default is 256 on a CPU and 4096 on "
        "a GPU.",
        least=1,
        size=True,
    )
    enable_chunked_prefill: bool = setting(True, "Split long prompts across steps.")
    enable_prefix_caching: bool = setting(True, "Reuse the KV blocks of shared prefixes.")
    scheduling_policy: Literal["priority", "fcfs"] = setting(
        "priority", "Serve a tenant's requests by their priority, or in order of arrival (fcfs)."
    )
    block_size: int = setting(16, "Number of tokens in a block of the KV cache.", least=1)
    kv_cache_memory_bytes: int | None = setting(
        None,
        "Size of the KV pool. On a CPU the default is a quarter of the available memory.",
        least=1,
        size=True,
    )
    num_gpu_blocks_override: int | None = setting(
        None, "Size of the KV pool in blocks, in place of --kv-cache-memory-bytes.", least=1
    )
    kv_store: str | None = setting(
        None,
        "A folder in which the prefix cache outlives the KV pool and the engine. Engines may share "
        "it. Its files reveal the prompts.",
    )
    kv_store_bytes: int = setting(
        32 << 30, "Disk space that --kv-store may use.", least=1, size=True
    )
    kv_store_host_bytes: int | None = setting(
        None,
        "Host memory for KV blocks that have left the pool, with or without --kv-store. With "
        "--kv-store on a GPU, the default is 16 GiB or a quarter of the available memory.",
        least=0,
        size=True,
    )
    gpu_memory_utilization: float = setting(
        0.9, "Share of each GPU's memory to use; the KV pool gets what is left.", least=0.01, most=1
    )
    kv_cache_dtype: KvDtype = setting(
        "auto", "Data type of the KV cache. auto is float16 on a CPU, and the weights' on a GPU."
    )
    dtype: Dtype = setting(
        "auto", "Data type of the weights. auto is the checkpoint's on a CPU, and 16-bit on a GPU."
    )
    quantization: str | None = setting(
        None,
        "Quantize the weights to int8, int4 or fp8 as they load. A checkpoint that is already "
        "quantized needs no flag, but vLLM's name for its kind is accepted.",
    )
    weight_cache_bytes: int = setting(
        32 << 30,
        "Disk space for packed weights, which make later starts on a CPU quick. 0 turns it off.",
        least=0,
        size=True,
    )
    model_impl: Literal["auto", "tailrace", "vllm", "transformers"] = setting(
        "auto",
        "Whose code runs the model: Tailrace's own (vllm means the same), or Transformers', which "
        "is slower. auto uses Transformers' only for a family that Tailrace lacks.",
    )
    backend: Literal["auto", "triton", "cpu", "reference"] = setting(
        "auto",
        "Kernels to use: triton (needs a GPU), cpu (native code) or reference (plain torch).",
    )
    attention_backend: Literal["TRITON_ATTN", "FLASH_ATTN", "FLASHINFER", "CUDNN"] = setting(
        "TRITON_ATTN",
        "Whose attention runs on a GPU: Tailrace's own (TRITON_ATTN), or that of "
        "FlashAttention-3, FlashInfer or cuDNN, which must be installed.",
    )
    tensor_parallel_size: int = setting(1, "Number of GPUs to split the model across.", least=1)
    data_parallel_size: int = setting(
        1,
        "Number of engines to start for the model. Each gets GPUs of its own, or an equal share of "
        "a CPU's cores.",
        least=1,
    )
    device_ids: str | None = setting(
        None, "The GPUs to use, such as 2,3. Default: those in CUDA_VISIBLE_DEVICES, or else all."
    )
    deterministic: bool = setting(
        False, "On a GPU, make a request's tokens independent of its batch, as they are on a CPU."
    )
    speculative_config: str | None = setting(
        None,
        'Speculative decoding, as JSON: {"model": "DRAFT_MODEL"}, {"method": "mtp"} or '
        '{"method": "ngram"}. It changes no token.',
    )
    enable_lora: bool = setting(
        False, "Accepted for compatibility with vLLM. Adapters need no such switch."
    )
    lora_modules: tuple[str, ...] = setting(
        (), "LoRA adapters in PEFT's format, each as NAME=PATH."
    )
    threads: int | None = setting(
        None, "Number of compute threads. The default is one for each available core.", least=1
    )
    enforce_eager: bool = setting(
        False, "Call each op from Python, without CUDA graphs or the CPU's recorded pass."
    )
    generation_config: str = setting(
        "auto",
        "Where sampling defaults come from: auto (the model's generation_config.json), vllm (no "
        "file), or a folder that has such a file.",
    )
    override_generation_config: str | None = setting(
        None, 'Changes to the sampling defaults, as JSON: {"temperature": 0.5}.', json=True
    )
    step_timeout: float = setting(
        120.0, "Restart the engine's core if it finishes no step in this many seconds.", least=0.1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantization not in (None, *ROUNDING_METHODS, *CHECKPOINT_METHODS):
            raise StartupError(
                f"--quantization {self.quantization} is not supported: use int8, int4 or fp8, or "
                "leave it out for a checkpoint that is already quantized"
            )
        if self.speculative_config:
            SpeculativeConfig.parse(self.speculative_config)
        if self.has_kv_store and not self.enable_prefix_caching:
            raise StartupError(
                "--kv-store and --kv-store-host-bytes extend the prefix cache: leave out "
                "--no-enable-prefix-caching"
            )
        if self.deterministic and self.attention_library:
            raise StartupError(
                "--deterministic needs --attention-backend TRITON_ATTN, not "
                f"{self.attention_backend}"
            )
        if len(self.adapters) < len(self.lora_modules):
            raise StartupError("--lora-modules: each adapter needs a name of its own")

    @property
    def has_kv_store(self) -> bool:
        return bool(self.kv_store or self.kv_store_host_bytes)

    @property
    def attention_library(self) -> str | None:
        return None if self.attention_backend == "TRITON_ATTN" else self.attention_backend

    @property
    def speculation(self) -> SpeculativeConfig | None:
        return SpeculativeConfig.parse(self.speculative_config) if self.speculative_config else None

    @property
    def max_draft_tokens(self) -> int:
        return self.speculation.num_speculative_tokens if self.speculation else 0

    @property
    def adapters(self) -> dict[str, str]:
        """Each adapter's folder or hub name, by its name."""
        return dict(map(parse_adapter, self.lora_modules))


def parse_adapter(text: str) -> tuple[str, str]:
    """As in vLLM, it is NAME=PATH or a JSON object with a name and a path."""
    try:
        described = json.loads(text)
        name = str(described["name"])
        path = str(described["path"])
    except (ValueError, TypeError, KeyError):
        name, _, path = text.partition("=")
    if not (name and path):
        raise StartupError(f"--lora-modules takes NAME=PATH, not {text!r}")
    return name, path
