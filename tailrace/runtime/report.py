"""The lines that start-up prints for the user."""

import re
import sys

from tailrace_engine.messages import EngineInfo
from tailrace_engine.settings import EngineSettings
from tailrace_shared.checkpoint import Checkpoint

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def describe_engine(checkpoint: Checkpoint, info: EngineInfo, settings: EngineSettings) -> None:
    say("Model", f"{checkpoint.names[0]}, with a context of {info.max_model_len:,} tokens")
    say("Back end", info.backend)
    if settings.data_parallel_size > 1:
        say("Engines", f"{settings.data_parallel_size}, each with a KV cache of its own")
    if info.kv_cache_bytes:  # an embedding model has no KV cache
        block_bytes = info.kv_cache_bytes - info.state_bytes
        tokens = block_bytes // info.kv_bytes_per_token
        gibibytes = block_bytes / 2**30
        per_token = f"{info.kv_bytes_per_token:,} bytes a token"
        say("KV cache", f"{per_token}; {tokens:,} tokens fit in {gibibytes:.2f} GiB")
    if info.state_bytes:
        say("States", f"up to {info.state_bytes / 2**30:.2f} GiB, for the recurrent layers")
    if info.note:
        say("Note", info.note)


def say(label: str, text: str) -> None:
    print(f"{label:<9} {text}", file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Remove control characters, so that a model's or a file's text cannot command the terminal."""
    return CONTROL_CHARACTERS.sub("", text)
