"""One run against one server."""

import asyncio
import random
import time
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tailrace.bench.settings import BenchSettings
from tailrace.bench.workloads import Workload
from tailrace.client import Client, ServerError


@dataclass
class Run:
    seconds: float = 0
    tokens: int = 0
    arrivals: list[list[float]] = field(default_factory=list)  # of each request's chunks
    errors: list[str] = field(default_factory=list)

    def figures(self) -> dict[str, float]:
        """A failed request adds no tokens and no latencies."""
        latencies = {
            "ttft": [times[0] for times in self.arrivals],
            "itl": [b - a for times in self.arrivals for a, b in pairwise(times)],
            "e2e": [times[-1] for times in self.arrivals],
        }
        return {
            "tokens_per_second": self.tokens / self.seconds,
            "requests_per_second": len(self.arrivals) / self.seconds,
        } | {
            f"{name}_p{share}_ms": 1000 * float(np.percentile(values, share))
            for name, values in latencies.items()
            for share in (50, 95, 99)
            if values
        }


async def measure(
    client: Client, model: str, workload: Workload, settings: BenchSettings, seed: str
) -> Run:
    bodies, run, gaps = workload.bodies(seed, settings.vocab), Run(), random.Random(0)
    slots = asyncio.Semaphore(len(bodies) if settings.rate else workload.concurrency)
    delays = accumulate(
        (gaps.expovariate(settings.rate) if settings.rate else 0 for _ in bodies), initial=0.0
    )
    common = {
        "model": model,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "ignore_eos": True,
        "stream_options": {"include_usage": True},
    }

    async def send(body: dict[str, Any], delay: float) -> None:
        await asyncio.sleep(delay)
        async with slots:
            try:
                run.arrivals.append(await timed(client, common | body))
                run.tokens += body["max_tokens"]
            except ServerError as error:
                run.errors.append(str(error))

    began = time.perf_counter()
    await asyncio.gather(*map(send, bodies, delays))
    run.seconds = time.perf_counter() - began
    return run


async def timed(client: Client, body: dict[str, Any]) -> list[float]:
    began, arrivals, made = time.perf_counter(), [], None
    async for chunk in client.stream("/v1/completions", body):
        if chunk.get("choices"):
            arrivals.append(time.perf_counter() - began)
        made = (chunk.get("usage") or {}).get("completion_tokens", made)
    if made != body["max_tokens"] or not arrivals:
        raise ServerError(f"asked for {body['max_tokens']} tokens, and the server reported {made}")
    return arrivals
