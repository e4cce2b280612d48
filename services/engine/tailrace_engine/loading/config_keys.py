"""Sorts the keys of a language model's config.json, so that none is ignored in silence.

A key is applied, harmless, refused, or named in a warning. Each family lists the keys that only it
applies, and passes them here as `family_keys`.
"""

import re
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from tailrace_engine.layers.rope import rope_parameters
from tailrace_engine.loading.generation_config import GENERATION_KEYS
from tailrace_shared.errors import StartupError

# These are applied for every family.
COMMON_KEYS = {
    "architectures",
    "auto_map",
    "compression_config",
    "configuration_files",
    "dtype",
    "head_dim",
    "hidden_size",
    "layer_types",
    "max_position_embeddings",
    "model_type",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "quantization_config",
    "sliding_window",
    "tie_word_embeddings",
    "torch_dtype",
    "transformers_weights",
    "vocab_size",
}
# A family that uses `layers.rope` applies these. Transformers moves them into `rope_parameters`.
ROPE_KEYS = (
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
)
# Transformers' models read the sections. Each has one order for them, which the other key repeats.
MROPE_KEYS = "rope_parameters.mrope_section", "rope_parameters.mrope_interleaved"
# These are the keys inside `rope_parameters` that are applied.
ROPE_PARAMETERS = {
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "factor",
    "high_freq_factor",
    "long_factor",
    "low_freq_factor",
    "mscale",
    "mscale_all_dim",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "rope_theta",
    "rope_type",
    "short_factor",
    "truncate",
    "type",
}
# These concern training, other heads, speed, or the tool that saved the file.
HARMLESS = re.compile(
    r"""
    _.* | .*_version | unsloth_.* | transformers\.js_config | is_llama_config | name_or_path
    | .*_token_ids? | tokenizer_class | prefix | task_specific_params | finetuning_task
    | .*dropout | .*_pdrop | initializer_(range|factor) | init_std | gradient_checkpointing
    | id2label | label2id | num_labels | problem_type | summary_.* | n_ctx | n_special
    | predict_special_tokens | return_dict | output_((cross_)?attentions|hidden_states|past)
    | (attn|experts)_implementation | pretraining_tp | chunk_size_feed_forward
    | reorder_and_upcast_attn | distributed_config | fusion_config | torchscript | use_bfloat16
    | tf_legacy_loss | is_decoder | add_cross_attention | cross_attention_hidden_size
    | tie_encoder_decoder | pruned_heads | output_router_logits
    | router_(aux_loss_coef|jitter_noise)
    | aux_loss_alpha | seq_aux | ep_size | moe_shared_expert_overlap | num_logits_to_keep
    | (mamba_)?chunk_size | use_mamba_kernels | mamba_ssm(_cache)?_dtype | residual_in_fp32
    | rescale_prenorm_residual | time_step_(min|max|floor) | mamba_dt_(min|max|init_floor) | mtp_.*
    """,
    re.VERBOSE,
)
# These must be null or have a listed value. Any other value makes another kind of model.
ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "is_encoder_decoder": (False,),
    "per_layer_config": ({}, []),
    "attention_chunk_size": (),
    "kv_sharing_modes": (),
}
# An unknown key needs no warning if it is null. These need none if they have this value.
OFF_VALUES = {
    "attn_output_gate": True,
    "mlp_only_layers": [],
    "moe_layer_freq": 1,
    "normalization_function": "rmsnorm",
    "rope_interleaved": False,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "use_mrope": False,
}


def check_keys(raw: dict[str, Any], config: Any, family_keys: Collection[str]) -> None:
    """Refuse the keys that Transformers applies and Tailrace does not."""
    check_plain_decoder(raw, family_keys)
    # A later Transformers may give the family a new option.
    for field in fields(config):
        is_set = raw.get(field.name, field.default) != field.default
        if is_set and not is_known(field.name, family_keys):
            raise unsupported(field.name, raw[field.name])


def check_plain_decoder(raw: dict[str, Any], family_keys: Collection[str] = ()) -> None:
    for key, allowed in ALLOWED_VALUES.items():
        if key not in family_keys and raw.get(key) is not None and raw[key] not in allowed:
            raise unsupported(key, raw[key])


def ignored_keys(raw: dict[str, Any], config: Any, family_keys: Collection[str]) -> list[str]:
    """Return the keys that are set, and that neither Tailrace nor Transformers knows."""
    ignored = []
    for key, value in raw.items():
        is_set = value is not None and value != OFF_VALUES.get(key)
        if is_set and not is_declared(config, key) and not is_known(key, family_keys):
            ignored.append(key)
    rope_keys = {key for parameters in rope_parameters(config).values() for key in parameters}
    nested = [f"rope_parameters.{key}" for key in sorted(rope_keys - ROPE_PARAMETERS)]
    return ignored + [key for key in nested if key not in family_keys]


def is_known(key: str, family_keys: Collection[str]) -> bool:
    lists = (COMMON_KEYS, family_keys, ALLOWED_VALUES, GENERATION_KEYS)
    return any(key in keys for keys in lists) or bool(HARMLESS.fullmatch(key))


def is_declared(config: Any, key: str) -> bool:
    """Whether Transformers' config class for this model type has the key as one of its options."""
    return any(field.name == key for field in fields(config))


def declared_value(config: Any, key: str) -> Any:
    """Return None for an option that this model type lacks, even if its config.json sets it."""
    return getattr(config, key) if is_declared(config, key) else None


def unsupported(key: str, value: object) -> StartupError:
    return StartupError(f"config.json sets {key} to {value!r}, which is not supported")
