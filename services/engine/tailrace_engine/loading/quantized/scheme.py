"""Reads a checkpoint's quantization config, and refuses what the decoders would misread.

The config names the method and the sizes of groups. Each matrix's own tensors then say whether it
is quantized, and to how many bits, so a checkpoint may mix formats as it likes.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tailrace_engine.settings import CHECKPOINT_METHODS, ROUNDING_METHODS
from tailrace_kernels.quantize import TargetKind
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError

log = logging.getLogger(__name__)

Layout = Literal["gptq", "gptq_v2", "awq", "scaled", "mxfp4", "gguf"]

LAYOUTS: dict[str, Layout] = {
    "gptq": "gptq",
    "auto-round": "gptq",
    "awq": "awq",
    "compressed-tensors": "scaled",
    "fp8": "scaled",
    "fbgemm_fp8": "scaled",
    "modelopt": "scaled",
    "mxfp4": "mxfp4",
    "gguf": "gguf",
}
COMPRESSED_FORMATS = (
    "dense",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "pack-quantized",
)
# Wherever these keys stand, they must be empty or have one of these values, in any case.
ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "adapter": (),
    "checkpoint_format": ("gptq", "gptq_v2", "gemm"),
    "fmt": ("e4m3",),
    "format": ("gptq", "gptq_v2", "gemm", *COMPRESSED_FORMATS),
    "is_marlin_format": (),
    "moe_sparsity_config": (),
    "pack_dtype": ("int32",),
    "packing_format": (
        "auto_gptq",
        "auto_awq",
        "auto_round",
        "auto_round:auto_awq",
        "auto_round:auto_gptq",
        "auto_round:gptqmodel",
    ),
    "quant_algo": ("fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4", "mixed_precision"),
    "quantization_status": ("compressed", "frozen"),
    "rotation": (),
    "sub_block_structure": (),
    "transform_config": (),
    "type": ("int", "float"),
}
SIZE_KEYS = ("group_size", "block_structure", "weight_block_size")
# These ask for activations or the KV cache to be rounded too, which only loses precision.
ACTIVATION_KEYS = (
    "activation_scheme",
    "input_activations",
    "kv_cache_quant_algo",
    "kv_cache_scheme",
    "output_activations",
)
NOTES = ("meta", "producer", "observer_kwargs")  # what is inside these is not read
# These say how the weights were made, which kernels once ran them, or what the tensors show too.
HARMLESS = re.compile(
    r"""
    quant_method | method | (.*_)?version | bits | sym | zero_point | desc_act | static_groups
    | config_groups | sparsity_config | dynamic | extra_config | quantized_layers | data_type
    | ignore | ignored_layers | (exclude_)?modules.* | lm_head | .*_to_quantize | scale_fmt
    | damp_.* | true_sequential | model_(name_or_path|file_base_name|seqlen) | dataset | tokenizer
    | batch_size | pad_token_id | module_name_preceding_first_block | cache_block_outputs
    | backend | use_(cuda_fp16|exllama) | disable_exllama | exllama_config | max_input_length
    | do_fuse | fuse_max_seq_len | act_group_aware | global_compression_ratio | activation_scale_ub
    | iters | nsamples | seqlen | (minmax_)?lr | amp | scale_dtype | enable_.* | low_gpu_mem_usage
    | gradient_accumulate_steps | dequantize | weight_per_tensor | act_per_tensor
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class Scheme:
    method: str
    layout: Layout
    bits: float  # the fewest that the config names
    group_sizes: tuple[int, ...] = ()  # all that it names
    rounds_activations: bool = False
    unknown_keys: tuple[str, ...] = ()

    def warn(self) -> None:
        if self.rounds_activations:
            log.warning(
                "The checkpoint's quantization also rounds activations or the KV cache. Tailrace "
                "takes only its weights, and does not use its scales for the rest."
            )
        if self.unknown_keys:
            log.warning(
                "quantization_config has %s, which Tailrace does not know and ignores.",
                ", ".join(self.unknown_keys),
            )


def rounding_method(quantization: str | None, scheme: Scheme | None) -> TargetKind | None:
    """Return what `--quantization` rounds to. As in vLLM, it may just name the checkpoint's own."""
    if quantization is None:
        return None
    if scheme is None and quantization in ROUNDING_METHODS:
        return ROUNDING_METHODS[quantization]
    if scheme is None:
        raise StartupError(
            f"--quantization {quantization} names a kind of checkpoint, and this one is not "
            "quantized: use int8, int4 or fp8 to quantize it as it loads"
        )
    if scheme.method not in CHECKPOINT_METHODS.get(quantization, ()):
        raise StartupError(
            f"--quantization {quantization} does not fit a checkpoint that is already quantized "
            f"with {scheme.method}: leave the flag out"
        )
    return None


def find_scheme(checkpoint: Checkpoint, raw: dict[str, Any]) -> Scheme | None:
    """`raw` is config.json. Older releases of two tools wrote a file of their own instead."""
    config = raw.get("quantization_config") or raw.get("compression_config")
    config = config or (raw.get("text_config") or {}).get("quantization_config")
    if config:
        return parse_scheme(config)
    modelopt = checkpoint.optional_config("hf_quant_config.json")
    if modelopt:
        return parse_scheme({"quant_method": "modelopt", **modelopt.get("quantization", {})})
    gptq = checkpoint.optional_config("quantize_config.json")
    return parse_scheme({"quant_method": "gptq", **gptq}) if gptq else None


def parse_scheme(config: object) -> Scheme:
    if not isinstance(config, dict):
        raise StartupError(f"quantization_config must be an object, not {config!r}")
    method = str(config.get("quant_method") or config.get("producer", {}).get("name")).lower()
    if method not in LAYOUTS:
        raise StartupError(
            f"the checkpoint is quantized with {method}, which is not supported: use a release in "
            "GPTQ, AWQ, compressed-tensors, FP8, NVFP4, MXFP4 or GGUF, or the 16-bit one"
        )
    if method == "gguf":  # the file's own tensors say everything
        return Scheme(method, "gguf", bits=float(config.get("bits_per_weight", 4)))
    entries = list(walk(config))
    for key, value in entries:
        if value and key in ALLOWED_VALUES and str(value).lower() not in ALLOWED_VALUES[key]:
            raise unsupported(key, value)
    if method == "awq" and str(config.get("version", "gemm")).lower() != "gemm":
        raise unsupported("version", config["version"])

    sizes = [value for key, value in entries if key in SIZE_KEYS and value]
    group_sizes = [size for each in sizes for size in (each if isinstance(each, list) else [each])]
    bits = [value for key, value in entries if key in ("bits", "num_bits") and value]
    if not all(isinstance(number, int) for number in [*group_sizes, *bits]):
        raise StartupError("quantization_config must give whole numbers for bits and group sizes")
    is_fp4 = "fp4" in f"{method} {config.get('quant_algo')}".lower()
    known = (*ALLOWED_VALUES, *SIZE_KEYS, *ACTIVATION_KEYS, *NOTES)
    unknown = [key for key in config if key not in known and not HARMLESS.fullmatch(key)]
    return Scheme(
        method=method,
        layout=layout_of(method, config),
        bits=min(bits, default=4 if is_fp4 else 8),
        group_sizes=tuple(size for size in group_sizes if size > 0),
        rounds_activations=any(key in ACTIVATION_KEYS and value for key, value in entries),
        unknown_keys=tuple(key for key in unknown if config[key]),
    )


def layout_of(method: str, config: dict[str, Any]) -> Layout:
    if method == "auto-round":
        packing = str(config.get("packing_format") or "auto_gptq")
        if "awq" in packing:
            return "awq"
        return "gptq" if "auto_gptq" in packing else "gptq_v2"
    if "gptq_v2" in (config.get("checkpoint_format"), config.get("format")):
        return "gptq_v2"
    return LAYOUTS[method]


def walk(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield every key and value, at any depth, but not from notes or about activations."""
    for key, value in config.items():
        yield key, value
        if isinstance(value, dict) and key not in (*NOTES, *ACTIVATION_KEYS):
            yield from walk(value)


def unsupported(key: str, value: object) -> StartupError:
    shown = "" if isinstance(value, dict) else f" to {value!r}"
    return StartupError(f"quantization_config sets {key}{shown}, which is not supported")
