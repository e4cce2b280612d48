"""The model card that an engine publishes."""

from pathlib import Path
from typing import Any

from tailrace_engine.messages import Capacity
from tailrace_engine.settings import EngineSettings
from tailrace_shared.checkpoint import Checkpoint, read_json
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import flag
from tailrace_shared.v1.events_pb2 import ModelCard, SamplingDefaults

GENERATION_CONFIG = "generation_config.json"
DEFAULTS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "top_k": "top_k",
    "repetition_penalty": "repetition_penalty",
    "max_tokens": "max_new_tokens",
}


def draft_card(checkpoint: Checkpoint, settings: EngineSettings) -> ModelCard:
    """All of the card that is known before the model loads."""
    for name in settings.adapters.keys() & checkpoint.names:
        raise StartupError(f"--lora-modules: {name} is the model's own name; choose another")
    for name in "lora_modules", "quantization", "speculative_config":
        if checkpoint.embeds and getattr(settings, name):
            raise StartupError(f"{flag(name)} does not apply to an embedding model")
    if checkpoint.embeds and settings.tensor_parallel_size > 1:
        raise StartupError("--tensor-parallel-size does not apply to an embedding model")
    generation_config = settings.generation_config
    own = checkpoint.folder / GENERATION_CONFIG
    model_config = read_json(own) if own.is_file() else {}
    if generation_config in ("auto", "vllm"):
        chosen = model_config if generation_config == "auto" else {}
    else:
        chosen = read_json(Path(generation_config) / GENERATION_CONFIG)
    configs = read_json(checkpoint.folder / "config.json"), model_config, chosen
    try:
        return ModelCard(
            key=checkpoint.key(),
            names=checkpoint.names,
            adapters=settings.adapters,
            embeds=checkpoint.embeds,
            eos_token_ids=sorted({token for config in configs for token in eos_ids(config)}),
            defaults=SamplingDefaults(**{ours: chosen.get(its) for ours, its in DEFAULTS.items()}),
        )
    except (TypeError, ValueError) as error:
        raise StartupError(
            f"{GENERATION_CONFIG} has a bad value ({error}): "
            "mend it or pass --generation-config vllm"
        ) from error


def complete_card(draft: ModelCard, capacity: Capacity) -> ModelCard:
    card = ModelCard(max_model_len=capacity.max_model_len, vocab_size=capacity.vocab_size)
    card.MergeFrom(draft)
    card.eos_token_ids[:] = [token for token in draft.eos_token_ids if 0 <= token < card.vocab_size]
    return card


def eos_ids(config: dict[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    return [ids] if isinstance(ids, int) else ids or []
