"""The flags of `tailrace bench`."""

from dataclasses import dataclass

from tailrace_shared.settings import Settings, setting


@dataclass(frozen=True)
class BenchSettings(Settings):
    workload: str = setting(
        "chat",
        "Workload to run: single, chat, prefix, long or copy, or for a large model decode, prompt "
        "or batch. Separate several with commas.",
    )
    requests: int | None = setting(None, "Requests in each run. Default: the workload's.", least=1)
    prompt_tokens: int | None = setting(
        None,
        "Median length of a prompt, without the shared prefix. Default: the workload's.",
        least=1,
    )
    output_tokens: int | None = setting(
        None, "Median length of an output. Default: the workload's.", least=1
    )
    spread: float | None = setting(
        None,
        "Sigma of the lognormal distribution that both lengths are drawn from. 0 makes them "
        "fixed. Default: the workload's.",
        least=0,
        most=3,
    )
    shared_tokens: int | None = setting(
        None, "Length of a prefix that all prompts share. Default: the workload's.", least=0
    )
    concurrency: str | None = setting(
        None,
        "Requests that are open at once. A list such as 1,4,16 measures each value. "
        "Default: the workload's.",
    )
    rate: float | None = setting(
        None,
        "Send this many requests a second, as a Poisson process, however many are already open. "
        "It replaces --concurrency.",
        least=0.001,
    )
    temperature: float = setting(0.0, "Sampling temperature. 0 is greedy.", least=0)
    top_p: float = setting(
        1.0, "Top-p of the requests. It matters only with a temperature above 0.", least=0, most=1
    )
    vocab: int = setting(30000, "Random prompts use token ids below this number.", least=2)
    repeats: int = setting(
        3, "Runs of each workload on each server. The figures are their medians.", least=1
    )
    seed: int | None = setting(
        None, "Random seed for the prompts. Default: a new one, so that no prompt is cached yet."
    )
    model: str | None = setting(None, "Model to ask for. Default: the first that a server lists.")
    api_key: str | None = setting(None, "API key to send to every server.")
    json: str | None = setting(None, "Write all figures to this JSON file.")
    plot: str | None = setting(None, "Plot throughput against latency in this .svg or .png file.")
