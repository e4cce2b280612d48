"""Reads a checkpoint's config, and refuses one that no family would run as Transformers does."""

import logging
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from tailrace_engine.loading import custom_code
from tailrace_engine.loading.config_keys import check_keys, ignored_keys
from tailrace_engine.loading.context_length import longrope_switch, warn_of_stray_window
from tailrace_engine.loading.quantized.scheme import find_scheme
from tailrace_engine.models.registry import (
    FAMILIES,
    family_of,
    is_known_architecture,
    is_served,
    is_wrapper,
)
from tailrace_shared.checkpoint import Checkpoint, read_json
from tailrace_shared.errors import StartupError, first_line

log = logging.getLogger(__name__)

AUTO_CLASS = "AutoModelForCausalLM"


def load_config(checkpoint: Checkpoint) -> Any:
    """Return Transformers' config for a checkpoint's language model, if it is of a known family."""
    raw = raw_config(checkpoint)
    check_architecture(raw)
    whole = parse_config(checkpoint, raw)
    config = whole
    if is_wrapper(whole.model_type):
        config = whole.text_config
        if config.model_type not in FAMILIES:
            raise StartupError(f"a language model of the type {config.model_type} is not supported")
        config.dtype = config.dtype or whole.dtype
        # Transformers follows one or the other, by the class that loads the checkpoint.
        is_tied = getattr(config, "tie_word_embeddings", False)
        config.tie_word_embeddings = is_tied or whole.tie_word_embeddings
    check_keys(raw_text_config(raw), config, family_of(config.model_type).config_keys)
    return config


def parse_config(checkpoint: Checkpoint, raw: dict[str, Any]) -> Any:
    check_no_custom_code(raw, trust_remote_code=checkpoint.trust_remote_code)
    find_scheme(checkpoint, raw)  # refuses one that is not supported
    try:
        return AutoConfig.from_pretrained(checkpoint.config_path.parent, trust_remote_code=False)
    except Exception as error:  # config validators raise classes of their own
        one_line = " ".join(str(error).split())
        raise StartupError(f"config.json is not valid: {one_line}") from error


def raw_config(checkpoint: Checkpoint) -> dict[str, Any]:
    raw = read_json(checkpoint.config_path)
    if "configuration_files" in raw:  # it lists other configs, for certain releases of Transformers
        try:
            raw, _ = PreTrainedConfig.get_config_dict(checkpoint.config_path.parent)
        except (OSError, ValueError, TypeError) as error:
            raise StartupError(f"cannot read configuration_files: {first_line(error)}") from error
    return raw


def architectures(raw: dict[str, Any]) -> list[str]:
    names = raw.get("architectures") or []
    if not isinstance(names, list):
        names = [names]
    return [str(name) for name in names]


def raw_text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """Qwen2.5-VL is published with its language model's keys at the top."""
    if is_wrapper(raw["model_type"]):
        return raw.get("text_config") or raw
    return raw


def check_architecture(raw: dict[str, Any]) -> None:
    model_type = str(raw.get("model_type"))
    names = architectures(raw)
    is_causal_lm = any(is_known_architecture(name) or name.endswith("CausalLM") for name in names)
    if names and not is_causal_lm and is_served(model_type):
        raise not_a_language_model(raw)
    if not is_served(model_type):
        raise StartupError(
            f"the architecture {(names or [model_type])[0]} (model_type {model_type}) is not "
            "supported by Tailrace's own code: serve it with --model-impl auto to try Transformers'"
        )


def not_a_language_model(raw: dict[str, Any]) -> StartupError:
    name = (architectures(raw) or [str(raw.get("model_type"))])[0]
    return StartupError(
        f"the architecture {name} is not supported: use a causal language model that Transformers "
        "has, or a sentence-transformers model"
    )


def check_no_custom_code(raw: dict[str, Any], *, trust_remote_code: bool) -> None:
    """A copy of Transformers' own code is allowed, unless Transformers would run that copy."""
    model_type = raw["model_type"]
    for reference in custom_code.references(raw, AUTO_CLASS):
        if trust_remote_code or not custom_code.is_copy_of_transformers(reference, model_type):
            raise StartupError(
                f"auto_map in config.json names custom code ({reference}), which Tailrace cannot "
                f"run: remove auto_map only if the model is a plain {model_type}"
            )


def warn_of_config(checkpoint: Checkpoint, config: Any, max_positions: int) -> None:
    raw = raw_config(checkpoint)
    custom_code.warn_not_run(custom_code.references(raw, AUTO_CLASS))
    custom_code.warn_of_custom_generate(checkpoint)
    family_keys = family_of(config.model_type).config_keys
    ignored = ignored_keys(raw_text_config(raw), config, family_keys)
    if is_wrapper(raw["model_type"]):
        outer = ignored_keys(raw, parse_config(checkpoint, raw), family_keys)
        ignored = ignored + outer if raw.get("text_config") else outer
    for name in architectures(raw):
        if not is_known_architecture(name):
            ignored.append(f"the architecture {name}")
    if ignored:
        log.warning(
            "config.json has %s, which Tailrace ignores, as Transformers' %s model does.",
            ", ".join(ignored),
            config.model_type,
        )
    warn_of_stray_window(config)
    switch = longrope_switch(config)
    if switch and max_positions > switch:
        log.warning(
            "Every request uses longrope's factors for long contexts, so that its answer does not "
            "depend on its batch. Transformers uses the short ones up to %d tokens, and "
            "--max-model-len %d does that too.",
            switch,
            switch,
        )
