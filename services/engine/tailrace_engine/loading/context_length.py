"""Decides how many tokens of context a model is served with."""

import logging
from typing import Any

from tailrace_engine.layers.rope import rope_parameters
from tailrace_engine.loading.config_keys import is_declared
from tailrace_shared.errors import StartupError

log = logging.getLogger(__name__)


def context_length(config: Any, max_model_len: int | None) -> int:
    """Return `max_model_len` if the language model allows it, or by default the longest allowed."""
    window = stray_window(config)
    if window and max_model_len and max_model_len > window:
        raise StartupError(
            f"--max-model-len {max_model_len} is past the sliding_window in config.json, which a "
            f"{config.model_type} model does not have: use at most {window}, or remove the key"
        )
    trained = trained_context(config)
    check_max_model_len(max_model_len, trained)
    return max_model_len or window or trained


def check_max_model_len(max_model_len: int | None, trained: int) -> None:
    if max_model_len and max_model_len > trained:
        raise StartupError(
            f"--max-model-len {max_model_len} is past the model's context: use at most {trained}"
        )


def trained_context(config: Any) -> int:
    rope = rope_parameters(config).get(None, {})
    context: int = config.max_position_embeddings
    if rope.get("rope_type") == "linear":
        return int(context * rope["factor"])
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Qwen's instructions add YaRN to a config, and leave max_position_embeddings as it was.
        return max(context, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return context


def longrope_switch(config: Any) -> int | None:
    """Return the length past which longrope uses its long factors, if the model has longrope."""
    for rope in rope_parameters(config).values():
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
    return None


def stray_window(config: Any) -> int | None:
    """Return a `sliding_window` that is shorter than the context, if the model type has no windows.

    Transformers' cache then drops old tokens, although its attention does not mask them. Past the
    window it gives one text with its cache and another without, so there is no answer to match.
    """
    if is_declared(config, "sliding_window"):
        return None
    layer_types = getattr(config, "layer_types", None)
    if layer_types and "sliding_attention" not in layer_types:
        return None
    window = getattr(config, "sliding_window", None)
    if isinstance(window, int) and 0 < window < trained_context(config):
        return window
    return None


def warn_of_stray_window(config: Any) -> None:
    window = stray_window(config)
    if window:
        log.warning(
            "The context is at most %d tokens, because config.json has a sliding_window that a %s "
            "model does not have. Remove the key to attend to the whole context.",
            window,
            config.model_type,
        )
