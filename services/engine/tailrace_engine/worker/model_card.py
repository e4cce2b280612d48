"""The model card: what an engine publishes so that a gateway can check requests for it."""

from pathlib import Path
from typing import Any

from tailrace_engine.loading.generation_config import (
    from_model_config,
    sampling_defaults,
    warn_of_unapplied,
)
from tailrace_engine.messages import EngineInfo
from tailrace_engine.settings import EngineSettings
from tailrace_shared.checkpoint import Checkpoint, read_json
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import flag
from tailrace_shared.v1.events_pb2 import ModelCard, SamplingDefaults

GENERATION_CONFIG = "generation_config.json"

ONLY_FOR_GENERATION = (
    "attention_backend",
    "kv_store",
    "kv_store_host_bytes",
    "lora_modules",
    "quantization",
    "speculative_config",
)


def draft_card(checkpoint: Checkpoint, settings: EngineSettings) -> ModelCard:
    """Return all of the card that is known before the model loads."""
    check_settings(checkpoint, settings)
    model_config = read_json(checkpoint.config_path)
    text_config = model_config.get("text_config")  # of a model with a vision tower
    if not isinstance(text_config, dict):
        text_config = model_config
    own = checkpoint.optional_config(GENERATION_CONFIG) if checkpoint.generates else {}
    if own is None:
        own = from_model_config(text_config | model_config)
    if settings.generation_config == "auto":
        chosen = own
    elif settings.generation_config == "vllm":
        chosen = {}
    else:
        chosen = read_json(Path(settings.generation_config) / GENERATION_CONFIG)
    overrides = settings.json_object("override_generation_config")
    if "temperature" in overrides:
        chosen = chosen | {"do_sample": True}  # or else the file's do_sample would undo it
    chosen = chosen | overrides
    context = text_config.get("max_position_embeddings") or text_config.get("n_positions")
    warn_of_unapplied(chosen, context)
    # An EOS token ends a request even if the sampling defaults come from elsewhere.
    configs = model_config, text_config, own, chosen
    try:
        return ModelCard(
            key=checkpoint.key(),
            names=checkpoint.names,
            adapters=settings.adapters,
            embeds=not checkpoint.generates,
            eos_token_ids=sorted({token for config in configs for token in eos_ids(config)}),
            defaults=SamplingDefaults(**sampling_defaults(chosen)),
        )
    except (TypeError, ValueError) as error:
        raise StartupError(
            f"{GENERATION_CONFIG} has a bad value ({error}): "
            "correct it or --override-generation-config, or pass --generation-config vllm"
        ) from error


def check_settings(checkpoint: Checkpoint, settings: EngineSettings) -> None:
    for name in settings.adapters:
        if name in checkpoint.names:
            raise StartupError(f"--lora-modules: {name} is the model's own name; choose another")
    if checkpoint.generates:
        return
    for name in ONLY_FOR_GENERATION:
        if getattr(settings, name) != getattr(EngineSettings(), name):
            raise StartupError(f"{flag(name)} does not apply to an embedding model or a classifier")
    if checkpoint.is_dummy:
        raise StartupError(
            "--load-format dummy does not apply to an embedding model or a classifier"
        )
    if settings.tensor_parallel_size > 1:
        raise StartupError(
            "--tensor-parallel-size does not apply to an embedding model or a classifier"
        )


def complete_card(draft: ModelCard, info: EngineInfo) -> ModelCard:
    card = ModelCard(
        max_model_len=info.max_model_len,
        vocab_size=info.vocab_size,
        labels=info.labels,
        embedding_size=info.embedding_size,
    )
    card.MergeFrom(draft)
    card.eos_token_ids[:] = [token for token in draft.eos_token_ids if 0 <= token < card.vocab_size]
    return card


def eos_ids(config: dict[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    return [ids] if isinstance(ids, int) else ids or []
