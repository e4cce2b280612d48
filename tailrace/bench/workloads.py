"""What is sent. Lengths are the same in every run; the seed changes only the tokens."""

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
    name: str
    requests: int
    concurrency: int
    prompt_tokens: int
    output_tokens: int
    spread: float = 0.0
    shared_tokens: int = 0

    def bodies(self, seed: str, vocab: int) -> list[dict[str, Any]]:
        sizes, content = random.Random(0), random.Random(seed)

        def length(median: int) -> int:
            return max(2, round(median * sizes.lognormvariate(0, self.spread)))

        def ids(count: int) -> list[int]:
            return content.choices(range(vocab // 30, vocab), k=count)  # past the special ones

        def prompt() -> list[int] | str:
            if self.name != "copy":
                return shared + ids(length(self.prompt_tokens))
            task = f"Task {content.randrange(10**6)}: copy this passage exactly."
            return f"{task}\n\nPassage: {PASSAGE}\n\nCopy: The mill"

        shared = ids(self.shared_tokens)
        return [
            {"prompt": prompt(), "max_tokens": length(self.output_tokens)}
            for _ in range(self.requests)
        ]


WORKLOADS = {
    each.name: each
    for each in (
        Workload("single", 4, 1, 64, 128),
        Workload("chat", 80, 50, 64, 64, spread=0.7),
        Workload("prefix", 48, 16, 24, 32, spread=0.5, shared_tokens=768),
        Workload("long", 4, 4, 2048, 64),
        Workload("copy", 4, 1, 0, 100),
    )
}


def chosen(settings: BenchSettings) -> list[Workload]:
    names = settings.workload.split(",")
    if unknown := set(names) - WORKLOADS.keys():
        raise StartupError(f"--workload {min(unknown)!r} is not one of {', '.join(WORKLOADS)}")
    sweep = settings.concurrency.split(",") if settings.concurrency else []
    if not all(each.isdecimal() and int(each) for each in sweep):
        raise StartupError("--concurrency takes whole numbers from 1, with commas between them")
    if sweep and settings.rate:
        raise StartupError("give --rate or --concurrency, not both")
    fields = "requests", "prompt_tokens", "output_tokens", "spread", "shared_tokens"
    changes = {name: value for name in fields if (value := getattr(settings, name)) is not None}
    return [
        replace(WORKLOADS[name], **changes, concurrency=int(count))
        for name in names
        for count in sweep or [str(WORKLOADS[name].concurrency)]
    ]
