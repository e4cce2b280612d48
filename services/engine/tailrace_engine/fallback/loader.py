"""Loads a checkpoint with Transformers' own class, and refuses it if its logits change."""

import logging
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tailrace_engine.fallback import check
from tailrace_engine.fallback.attention import UnsupportedError
from tailrace_engine.fallback.model import PackedLinear, TransformersModel
from tailrace_engine.layers.rope import check_rope
from tailrace_engine.loading import custom_code
from tailrace_engine.loading.adapters import check_no_bundled_adapter
from tailrace_engine.loading.config_keys import ROPE_KEYS, check_plain_decoder, ignored_keys
from tailrace_engine.loading.context_length import (
    context_length,
    longrope_switch,
    warn_of_stray_window,
)
from tailrace_engine.loading.files.find import find_tensors
from tailrace_engine.loading.quantized.scheme import find_scheme, rounding_method
from tailrace_engine.loading.rounding import Role, Rounding
from tailrace_engine.loading.weights import Weights, list_tensors, unexpected_tensors
from tailrace_engine.models import config as model_config
from tailrace_engine.models.family import CausalLM, check_layer_types
from tailrace_engine.models.loader import check_fits
from tailrace_engine.settings import EngineSettings
from tailrace_kernels.ops import Ops
from tailrace_kernels.quantize import BITS_PER_WEIGHT
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError, first_line

log = logging.getLogger(__name__)

ROUTER_NAMES = ("gate", "router")


def load_transformers_model(
    checkpoint: Checkpoint, ops: Ops[Any], dtype: torch.dtype | None, settings: EngineSettings
) -> TransformersModel:
    if settings.lora_modules:
        raise StartupError("--lora-modules is not supported with a model on Transformers' code")
    if checkpoint.is_dummy:
        raise StartupError(
            "--load-format dummy is not supported with a model on Transformers' code"
        )
    config = checked_config(checkpoint)
    max_positions = served_context(config.get_text_config(), settings.max_model_len)
    name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]
    rounding = Rounding(rounding_method(settings.quantization, None))
    try:
        model = load_checked(checkpoint, config, ops, dtype, rounding, max_positions)
    except (StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a model that we have never seen may fail in any way
        is_known = isinstance(error, UnsupportedError)
        reason = error if is_known else f"fails here ({type(error).__name__}: {first_line(error)})"
        raise StartupError(f"Transformers' {name} cannot be served: it {reason}") from error
    warn_of_config(checkpoint, config.get_text_config())
    log.warning(
        "The model runs on Transformers' %s, over Tailrace's paged attention. That is slower than "
        "Tailrace's own code, and does not promise the same bits alone and in a batch.",
        name,
    )
    return model


def checked_config(checkpoint: Checkpoint) -> Any:
    raw = model_config.raw_config(checkpoint)
    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(raw.get("model_type")))
    names = model_config.architectures(raw)
    is_causal_lm = any(name == causal_class or name.endswith("CausalLM") for name in names)
    is_multimodal = "text_config" in raw
    if not causal_class or (names and not is_causal_lm and not is_multimodal):
        raise model_config.not_a_language_model(raw)
    config = model_config.parse_config(checkpoint, raw)
    scheme = find_scheme(checkpoint, raw)
    if scheme:
        raise StartupError(
            f"a checkpoint that is quantized with {scheme.method} cannot run on Transformers' "
            "code: use the model's 16-bit release"
        )
    text_config = config.get_text_config()
    check_plain_decoder(raw.get("text_config") or raw, family_keys=["per_layer_config"])
    check_layer_types(text_config, CausalLM.layer_types)
    check_rope(text_config, allows_partial=True, allows_layer_types=True)
    check_no_bundled_adapter(checkpoint)
    return config


def warn_of_config(checkpoint: Checkpoint, config: Any) -> None:
    raw = model_config.raw_config(checkpoint)
    custom_code.warn_not_run(custom_code.references(raw, model_config.AUTO_CLASS))
    custom_code.warn_of_custom_generate(checkpoint)
    warn_of_stray_window(config)
    undeclared = ignored_keys(raw.get("text_config") or raw, config, ROPE_KEYS)
    if undeclared:
        log.warning(
            "config.json has %s, which Transformers' %s model does not declare and may ignore.",
            ", ".join(undeclared),
            config.model_type,
        )


def served_context(config: Any, max_model_len: int | None) -> int:
    if getattr(config, "max_position_embeddings", None) is None:
        if max_model_len is None:
            raise StartupError("config.json has no max_position_embeddings: give --max-model-len")
        return max_model_len
    context = context_length(config, max_model_len)
    switch = longrope_switch(config) or context
    if context <= switch:
        return context
    reason = "Transformers' longrope changes with the longest request of a batch"
    if max_model_len:
        raise StartupError(f"--max-model-len must be at most {switch}: past that, {reason}")
    log.warning("The context is cut to %d tokens. Past that, %s.", switch, reason)
    return switch


def load_checked(
    checkpoint: Checkpoint,
    config: Any,
    ops: Ops[Any],
    dtype: torch.dtype | None,
    rounding: Rounding,
    max_positions: int,
) -> TransformersModel:
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    check_fits(weight_bytes(skeleton, ops, dtype or torch.bfloat16, rounding), ops.device)
    dtype = Weights(find_tensors(checkpoint), dtype).dtype
    check_fits(weight_bytes(skeleton, ops, dtype, rounding), ops.device)

    model = read_model(checkpoint, dtype)
    move_to_back_end(model, ops, dtype, rounding)
    prompts = check.make_prompts(config.get_text_config().vocab_size, max_positions, ops.device)
    expected = check.plain_logits(model, prompts)
    paged = TransformersModel(model, ops, max_positions)
    check.check_paged_logits(paged, prompts, expected, ops.activation_dtype(dtype))
    return paged


def weight_bytes(model: nn.Module, ops: Ops[Any], dtype: torch.dtype, rounding: Rounding) -> int:
    linear = sum(each.weight.numel() for each in model.modules() if type(each) is nn.Linear)
    other = 0
    for module_name, module in model.named_modules():
        own = [] if type(module) is nn.Linear else list(module.parameters(recurse=False))
        if rounding.method and any(parameter.ndim > 2 for parameter in own):
            raise StartupError(
                f"--quantization is not supported with {module_name} on Transformers' code"
            )
        other += sum(parameter.numel() for parameter in own)
    bits = BITS_PER_WEIGHT[rounding.method] if rounding.method else 8 * dtype.itemsize
    linear_bytes = round(linear * bits / 8)
    return linear_bytes + other * ops.activation_dtype(dtype).itemsize


def read_model(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.ERROR)  # its report would repeat the errors below
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            config=model_config.parse_config(checkpoint, model_config.raw_config(checkpoint)),
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    model, report = loaded
    if report["missing_keys"]:
        missing = list_tensors(sorted(report["missing_keys"]))
        raise StartupError(f"the checkpoint lacks {missing}: check that it is complete")
    if report["unexpected_keys"]:
        raise unexpected_tensors(sorted(report["unexpected_keys"]))
    return model.requires_grad_(False)


def move_to_back_end(model: Any, ops: Ops[Any], dtype: torch.dtype, rounding: Rounding) -> None:
    """Pack each plain linear layer, and give the other parameters the type of the activations."""
    head = model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    for name in names:
        linear = model.get_submodule(name)
        if name.rpartition(".")[2] not in ROUTER_NAMES:
            role = Role.VOCABULARY if linear is head else Role.OTHER
            linear.to(dtype)
            packed = ops.pack(rounding.apply([linear.weight], role, ops), linear.bias)
            model.set_submodule(name, PackedLinear(ops, packed))
    activation_dtype = ops.activation_dtype(dtype)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.promote_types(parameter.dtype, activation_dtype))
    model.to(ops.device)
