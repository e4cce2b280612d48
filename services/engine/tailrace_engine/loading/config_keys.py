"""Every key of a decoder's config.json is followed, harmless, refused or warned of."""

import re
from dataclasses import fields
from typing import Any

from tailrace_engine.loading.generation_config import GENERATION_KEYS
from tailrace_shared.errors import StartupError

FOLLOWED = re.compile(
    r"""
    model_type | architectures | auto_map | (torch_)?dtype | quantization_config
    | configuration_files | transformers_weights | vocab_size | tie_word_embeddings
    | hidden_size | intermediate_size | head_dim | num_(hidden_layers|attention_heads)
    | num_key_value_heads | hidden_act | rms_norm_eps | (attention|mlp)_bias
    | (original_)?max_position_embeddings | rope_(parameters|scaling|theta) | partial_rotary_factor
    | (use_)?sliding_window | max_window_layers | layer_types
    | n_(embd|head|inner|layer|positions) | activation_function | layer_norm_epsilon
    | scale_attn_weights | scale_attn_by_inverse_layer_idx
    """,
    re.VERBOSE,
)
# They concern training, other heads, speed or the tool that saved the file.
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
    | tie_encoder_decoder | pruned_heads
    """,
    re.VERBOSE,
)
# Any other value makes another kind of model.
REQUIRED: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "is_encoder_decoder": (False,),
    "per_layer_config": ({}, []),
    "attention_chunk_size": (),
    "kv_sharing_modes": (),
}
SWITCHED_OFF = {"rope_interleaved": False, "use_mrope": False}
ROPE_KEYS = re.compile(
    r"(rope_)?type|rope_theta|((low_freq|high_freq|partial_rotary)_)?factor"
    r"|original_max_position_embeddings"
)


def check_keys(raw: dict[str, Any], config: Any) -> None:
    """Refuse the keys that Transformers applies and Tailrace does not."""
    for key, allowed in REQUIRED.items():
        if raw.get(key) is not None and raw[key] not in allowed:
            raise unsupported(key, raw[key])
    # A later Transformers may give the family a new option.
    for field in fields(config):
        if not is_understood(field.name) and raw.get(field.name, field.default) != field.default:
            raise unsupported(field.name, raw[field.name])


def ignored_keys(raw: dict[str, Any], config: Any) -> list[str]:
    """Those that are not on any list, and that Transformers does not declare either."""
    declared = {field.name for field in fields(config)}
    ignored = [
        key
        for key, value in raw.items()
        if value != SWITCHED_OFF.get(key) and key not in declared and not is_understood(key)
    ]
    rope = getattr(config, "rope_parameters", None) or {}
    return ignored + [f"rope_parameters.{key}" for key in rope if not ROPE_KEYS.fullmatch(key)]


def is_understood(key: str) -> bool:
    if key in REQUIRED or key in GENERATION_KEYS:
        return True
    return bool(FOLLOWED.fullmatch(key) or HARMLESS.fullmatch(key))


def unsupported(key: str, value: object) -> StartupError:
    return StartupError(f"config.json sets {key} to {value!r}, which is not supported")
