"""Writes a GGUF model's config and tokenizer into folders, as if they came from the hub."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tailrace_shared.derived_files import keep
from tailrace_shared.errors import StartupError, first_line
from tailrace_shared.gguf.config import make_config, shortest
from tailrace_shared.gguf.header import Header, read_headers
from tailrace_shared.gguf.tokenizer import end_token_ids, make_tokenizer, make_tokenizer_config

SAMPLING_PREFIX = "general.sampling."
SAMPLING_KEYS = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}


def describe_in_folders(paths: Sequence[Path], *, with_tokenizer: bool) -> tuple[Path, Path | None]:
    """Return the folder of the config, and that of the tokenizer.

    Beside a config, Transformers would choose its family's own tokenizer over the file's.
    """
    header = read_headers(paths)
    try:
        configs = make_configs(header)
        tokenizer = make_tokenizer_files(header.metadata) if with_tokenizer else None
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise StartupError(
            f"the metadata of {paths[0]} is not valid: {first_line(error)}"
        ) from error
    return keep(configs), keep(tokenizer) if tokenizer else None


def make_configs(header: Header) -> dict[str, str]:
    generation = {}
    for key, value in header.metadata.items():
        if key.startswith(SAMPLING_PREFIX):
            name = key.removeprefix(SAMPLING_PREFIX)
            generation[SAMPLING_KEYS.get(name, name)] = shortest(value)
    generation["eos_token_id"] = end_token_ids(header.metadata)
    # Without these, Transformers would give the ids of its family's first model.
    ids = {f"{name}_token_id": None for name in ("bos", "eos", "pad")}
    return {
        "config.json": json.dumps(make_config(header) | ids),
        "generation_config.json": json.dumps(generation),
    }


def make_tokenizer_files(metadata: dict[str, Any]) -> dict[str, str]:
    return {
        "tokenizer.json": make_tokenizer(metadata),
        "tokenizer_config.json": json.dumps(make_tokenizer_config(metadata)),
    }
