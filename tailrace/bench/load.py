"""Sends one workload to one server, and times it."""

import asyncio
import random
import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from tailrace.bench.settings import BenchSettings
from tailrace.bench.workloads import Workload
from tailrace.client import Client, ServerError

PERCENTILES = (50, 95, 99)


@dataclass
class Run:
    """A failed request adds an error, but no tokens and no times."""

    seconds: float = 0
    output_tokens: int = 0
    chunk_times: list[list[float]] = field(default_factory=list)  # one list for each request
    errors: list[str] = field(default_factory=list)

    def figures(self) -> dict[str, float]:
        """Rates, and percentiles of the first-token, inter-token and end-to-end latencies."""
        latencies: dict[str, list[float]] = {"ttft": [], "itl": [], "e2e": []}
        for times in self.chunk_times:
            latencies["ttft"].append(times[0])
            latencies["itl"] += [later - earlier for earlier, later in pairwise(times)]
            latencies["e2e"].append(times[-1])
        figures = {
            "tokens_per_second": self.output_tokens / self.seconds,
            "requests_per_second": len(self.chunk_times) / self.seconds,
        }
        for name, seconds in latencies.items():
            if not seconds:
                continue
            for percentile in PERCENTILES:
                milliseconds = 1000 * float(np.percentile(seconds, percentile))
                figures[f"{name}_p{percentile}_ms"] = milliseconds
        return figures


async def measure(
    client: Client, model: str, workload: Workload, settings: BenchSettings, seed: str
) -> Run:
    run = Run()
    bodies = workload.bodies(seed, settings.vocab)
    delays = send_delays(len(bodies), settings.rate)
    open_requests = asyncio.Semaphore(len(bodies) if settings.rate else workload.concurrency)
    common_fields = {
        "model": model,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "ignore_eos": True,
        "stream_options": {"include_usage": True},
    }

    async def send(body: dict[str, Any], delay: float) -> None:
        await asyncio.sleep(delay)
        async with open_requests:
            try:
                times = await time_chunks(client, common_fields | body)
            except ServerError as error:
                run.errors.append(str(error))
            else:
                run.chunk_times.append(times)
                run.output_tokens += body["max_tokens"]

    began = time.perf_counter()
    await asyncio.gather(*map(send, bodies, delays))
    run.seconds = time.perf_counter() - began
    return run


def send_delays(count: int, rate: float | None) -> list[float]:
    """Seconds from the start to each request: a Poisson process that is the same in every run."""
    if not rate:
        return [0.0] * count
    generator = random.Random(0)
    delays = [0.0]
    while len(delays) < count:
        delays.append(delays[-1] + generator.expovariate(rate))
    return delays


async def time_chunks(client: Client, body: dict[str, Any]) -> list[float]:
    """Seconds from sending the request to each chunk. A wrong count of tokens is an error."""
    began = time.perf_counter()
    times = []
    reported = None
    async for chunk in client.stream("/v1/completions", body):
        if chunk.get("choices"):
            times.append(time.perf_counter() - began)
        usage = chunk.get("usage") or {}
        reported = usage.get("completion_tokens", reported)
    asked = body["max_tokens"]
    if reported != asked or not times:
        raise ServerError(f"asked for {asked} tokens, and the server reported {reported}")
    return times
