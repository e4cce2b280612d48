"""The requests that `tailrace bench` sends."""

import random
from dataclasses import dataclass, replace
from typing import Any

from tailrace.bench.settings import BenchSettings
from tailrace_shared.errors import StartupError

PASSAGE = (
    "The mill stands where the valley narrows. A weir turns part of the river into a stone "
    "channel, and a wooden gate at its end decides how much water meets the wheel. In dry summers "
    "the miller fills the pond all night and grinds for a few hours after dawn. Below the wheel "
    "the water runs through a second channel and joins the river again beside the old bridge, "
    "where children look for trout. Twice a year the whole village comes to clear the weeds, "
    "because a slow current there would drown the wheel and stop the stones."
)


@dataclass(frozen=True)
class Workload:
    """The fields mean what the flags of the same names do."""

    name: str
    requests: int
    concurrency: int
    prompt_tokens: int
    output_tokens: int
    spread: float = 0.0
    shared_tokens: int = 0

    def bodies(self, seed: str, vocab: int) -> list[dict[str, Any]]:
        """The seed changes only the prompts' tokens. The lengths are the same in every run."""
        lengths = random.Random(0)
        content = random.Random(seed)
        ordinary_ids = range(vocab // 30, vocab)  # special tokens usually have the lowest ids

        def draw_length(median: int) -> int:
            return max(2, round(median * lengths.lognormvariate(0, self.spread)))

        shared_prefix = content.choices(ordinary_ids, k=self.shared_tokens)
        bodies = []
        for _ in range(self.requests):
            prompt: str | list[int]
            if self.name == "copy":
                task = f"Task {content.randrange(10**6)}: copy this passage exactly."
                prompt = f"{task}\n\nPassage: {PASSAGE}\n\nCopy: The mill"
            else:
                length = draw_length(self.prompt_tokens)
                prompt = shared_prefix + content.choices(ordinary_ids, k=length)
            bodies.append({"prompt": prompt, "max_tokens": draw_length(self.output_tokens)})
        return bodies


STANDARD_WORKLOADS = (
    Workload("single", requests=4, concurrency=1, prompt_tokens=64, output_tokens=128),
    Workload("chat", requests=80, concurrency=50, prompt_tokens=64, output_tokens=64, spread=0.7),
    Workload(
        "prefix",
        requests=48,
        concurrency=16,
        prompt_tokens=24,
        output_tokens=32,
        spread=0.5,
        shared_tokens=768,
    ),
    Workload("long", requests=4, concurrency=4, prompt_tokens=2048, output_tokens=64),
    Workload("copy", requests=4, concurrency=1, prompt_tokens=0, output_tokens=100),
    # These three are short enough for a large model on a CPU.
    Workload("decode", requests=1, concurrency=1, prompt_tokens=8, output_tokens=64),
    Workload("prompt", requests=1, concurrency=1, prompt_tokens=512, output_tokens=2),
    Workload("batch", requests=16, concurrency=16, prompt_tokens=16, output_tokens=24),
)
WORKLOADS = {workload.name: workload for workload in STANDARD_WORKLOADS}


def chosen_workloads(settings: BenchSettings) -> list[Workload]:
    """Each workload that --workload names, changed by the other flags, at each concurrency."""
    names = settings.workload.split(",")
    unknown = set(names) - WORKLOADS.keys()
    if unknown:
        raise StartupError(f"--workload {min(unknown)!r} is not one of {', '.join(WORKLOADS)}")
    concurrencies = parse_concurrencies(settings.concurrency)
    if concurrencies and settings.rate:
        raise StartupError("give --rate or --concurrency, not both")
    overrides = {}
    for field in ("requests", "prompt_tokens", "output_tokens", "spread", "shared_tokens"):
        value = getattr(settings, field)
        if value is not None:
            overrides[field] = value
    workloads = []
    for name in names:
        workload = replace(WORKLOADS[name], **overrides)
        for concurrency in concurrencies or [workload.concurrency]:
            workloads.append(replace(workload, concurrency=concurrency))
    return workloads


def parse_concurrencies(text: str | None) -> list[int]:
    numbers = text.split(",") if text else []
    if not all(number.isdecimal() and int(number) > 0 for number in numbers):
        raise StartupError("--concurrency takes whole numbers from 1, with commas between them")
    return [int(number) for number in numbers]
