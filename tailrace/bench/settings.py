"""The flags of `tailrace bench`."""

from dataclasses import dataclass

from tailrace_shared.settings import Settings, setting


@dataclass(frozen=True)
class BenchSettings(Settings):
    workload: str = setting("chat", "single, chat, prefix, long or copy; or several, with commas.")
    requests: int | None = setting(None, "In a run. This and the next five override.", least=1)
    prompt_tokens: int | None = setting(None, "Median of a request's own prompt.", least=1)
    output_tokens: int | None = setting(None, "Median of its output.", least=1)
    spread: float | None = setting(None, "Sigma of both lengths' lognormal.", least=0, most=3)
    shared_tokens: int | None = setting(None, "Prefix common to all requests.", least=0)
    concurrency: str | None = setting(None, "Open requests; a list such as 1,4,16 is a sweep.")
    rate: float | None = setting(None, "Poisson arrivals a second, with no cap.", least=0.001)
    temperature: float = setting(0.0, "0 is greedy.", least=0)
    top_p: float = setting(1.0, "With a temperature.", least=0, most=1)
    vocab: int = setting(30000, "Random prompts use token ids below this.", least=2)
    repeats: int = setting(3, "Runs of each server; figures are their medians.", least=1)
    seed: int | None = setting(None, "Of the prompts. Default: a new one, which no cache knows.")
    model: str | None = setting(None, "Default: the first that each server lists.")
    api_key: str | None = setting(None, "Sent to every server.")
    json: str | None = setting(None, "Write all figures to this file.")
    plot: str | None = setting(None, "Draw throughput against latency in this .svg or .png.")
