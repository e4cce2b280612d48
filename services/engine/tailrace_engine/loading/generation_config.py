"""Takes sampling defaults from a generation config, and warns of keys that are not applied."""

import logging
from typing import Any

log = logging.getLogger(__name__)

# For each sampling option that can have a default, its key in the generation config.
DEFAULTS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "top_k": "top_k",
    "repetition_penalty": "repetition_penalty",
    "max_tokens": "max_new_tokens",
}
APPLIED = {*DEFAULTS.values(), "do_sample", "eos_token_id"}
# These concern speed or the form of `generate`'s result, or matter only with one of NOT_APPLIED.
HARMLESS = {
    "_commit_hash",
    "_from_model_config",
    "assistant_confidence_threshold",
    "assistant_lookbehind",
    "attn_implementation",
    "bos_token_id",
    "cache_config",
    "cache_implementation",
    "chat_format",
    "compile_config",
    "decoder_start_token_id",
    "disable_compile",
    "diversity_penalty",
    "early_stopping",
    "length_penalty",
    "low_memory",
    "max_cache_len",
    "max_matching_ngram_size",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "num_beam_groups",
    "output_attentions",
    "output_hidden_states",
    "output_logits",
    "output_scores",
    "pad_token_id",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "remove_invalid_values",
    "renormalize_logits",
    "return_dict_in_generate",
    "target_lookbehind",
    "transformers_version",
    "use_cache",
}
# These change Transformers' text. Each is listed with the value that turns it off.
NOT_APPLIED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_length": 20,  # Transformers' default, which older releases wrote out
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
GENERATION_KEYS = APPLIED | HARMLESS | NOT_APPLIED.keys()


def from_model_config(config: dict[str, Any]) -> dict[str, Any]:
    """Older checkpoints have no generation config, and keep its keys in config.json."""
    return {key: value for key, value in config.items() if key in GENERATION_KEYS}


def sampling_defaults(config: dict[str, Any]) -> dict[str, Any]:
    defaults = {option: config.get(key) for option, key in DEFAULTS.items()}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def warn_of_unapplied(config: dict[str, Any], context: object) -> None:
    """`context` is the model's context length. A `max_length` that equals it is not warned of."""
    unapplied = [
        key
        for key, value in config.items()
        if key not in APPLIED | HARMLESS and value not in (None, NOT_APPLIED.get(key))
    ]
    if "max_length" in unapplied and config["max_length"] == context:
        unapplied.remove("max_length")
    if unapplied:
        log.warning(
            "The generation config sets %s, which Tailrace does not apply, so its text may differ "
            "from that of Transformers' generate. --generation-config vllm leaves the config out.",
            ", ".join(unapplied),
        )
