"""What start-up tells the user."""

import sys

from tailrace_engine.messages import EngineInfo
from tailrace_shared.checkpoint import Checkpoint


def describe(checkpoint: Checkpoint, capacity: EngineInfo) -> None:
    tokens = capacity.num_blocks * capacity.block_size
    size = tokens * capacity.kv_bytes_per_token / 2**30
    say("Model", f"{checkpoint.names[0]}, with a context of {capacity.max_model_len:,} tokens")
    say("Back end", capacity.backend)
    if tokens:
        each = f"{capacity.kv_bytes_per_token:,} bytes a token"
        say("KV cache", f"{each}; {tokens:,} tokens fit in {size:.2f} GiB")
    if capacity.note:
        say("Note", capacity.note)


def say(label: str, text: str) -> None:
    print(f"{label:<9} {text}", file=sys.stderr, flush=True)
