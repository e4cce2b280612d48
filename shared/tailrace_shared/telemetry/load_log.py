"""Logs a line of each model's load at intervals."""

import asyncio
import time
from collections.abc import Callable, Mapping

import structlog

from tailrace_shared.v1.events_pb2 import Load

log = structlog.get_logger()

Loads = Mapping[str, Load]  # by engine id


async def log_load(read: Callable[[], Mapping[str, Loads]], interval: float) -> None:
    """`read` gives the loads by the model's name. An idle model gets no line."""
    before = read()
    began = time.monotonic()
    while True:
        await asyncio.sleep(interval)
        now = read()
        ended = time.monotonic()
        for model, loads in now.items():
            summary = summarize(loads, before.get(model, {}), ended - began)
            if any(summary.values()):
                log.info("load", model=model, engines=len(loads), **summary)
        before = now
        began = ended


def summarize(loads: Loads, before: Loads, seconds: float) -> dict[str, float]:
    """Rates leave out a new engine, since its counts cover an unknown time."""
    pairs = [(load, before[engine]) for engine, load in loads.items() if engine in before]
    prompt = sum(new.prompt_tokens - old.prompt_tokens for new, old in pairs)
    cached = sum(new.cached_tokens - old.cached_tokens for new, old in pairs)
    generated = sum(new.generated_tokens - old.generated_tokens for new, old in pairs)
    usage = sum(load.kv_cache_usage for load in loads.values())
    return {
        "running": sum(load.running for load in loads.values()),
        "waiting": sum(load.waiting + load.backlog for load in loads.values()),
        "kv_cache_usage": round(usage / max(1, len(loads)), 4),
        "prompt_tokens_per_second": round(prompt / seconds, 1),
        "output_tokens_per_second": round(generated / seconds, 1),
        "prefix_cache_hit_rate": round(cached / max(1, prompt), 3),
    }
