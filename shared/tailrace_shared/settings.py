"""Settings are frozen dataclasses whose fields are also the command line's flags."""

import json
import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

from tailrace_shared.errors import StartupError

T = TypeVar("T")
MAX_LOGPROBS = 20
MAX_IMAGES = 999
SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgtKMGT])(i?B)?)?")
SIZE_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}


def setting(
    default: T, about: str, *, least: float | None = None, most: float | None = None, **more: Any
) -> T:
    """Declare a flag with its help text and bounds.

    With `size=True` it accepts 8k or 2GiB, and with `auto=True` also auto or -1 for its default.
    With `json=True` it is the text of a JSON object.
    """
    return field(default=default, metadata={"help": about, "least": least, "most": most, **more})


def parse_size(text: str) -> int:
    """Read 8k as 8,000 and 8K as 8,192, as vLLM does, and 2GB and 2GiB as usual."""
    match = SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 4096, 8k, 8K or 2GiB")
    number, prefix, unit = match.groups()
    if not prefix:
        return int(float(number))
    is_binary = (unit == "iB") if unit else prefix.isupper()
    base = 1024 if is_binary else 1000
    return int(float(number) * base ** SIZE_POWERS[prefix.lower()])


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Settings:
    """The base of every group of settings. It checks each field's bounds."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            least = each.metadata.get("least")
            most = each.metadata.get("most")
            # The comparisons are negated so that NaN fails them.
            if value is not None and least is not None and not value >= least:
                raise StartupError(f"{flag(each.name)} must be at least {least}, not {value}")
            if value is not None and most is not None and not value <= most:
                raise StartupError(f"{flag(each.name)} must be at most {most}, not {value}")
            if each.metadata.get("json"):
                self.json_object(each.name)

    def json_object(self, name: str) -> dict[str, Any]:
        """Parse a field that holds JSON. One that is not set is empty."""
        text = getattr(self, name) or "{}"
        try:
            value = json.loads(text)
        except ValueError as error:
            raise StartupError(f"{flag(name)} is not valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise StartupError(f'{flag(name)} takes a JSON object, such as {{"key": 1}}')
        return value


@dataclass(frozen=True)
class ModelSettings(Settings):
    served_model_name: tuple[str, ...] = setting(
        (), "Names by which clients ask for the model. Default: MODEL."
    )
    revision: str | None = setting(None, "Branch, tag or commit on the hub.")
    tokenizer: str | None = setting(None, "Hub name or folder of the tokenizer. Default: MODEL.")
    tokenizer_revision: str | None = setting(
        None, "Branch, tag or commit of the tokenizer, if it differs from the model's."
    )
    hf_overrides: str | None = setting(
        None, "Keys to change in the model's config.json, as a JSON object.", json=True
    )
    hf_config_path: str | None = setting(
        None, "Hub name or folder of the config.json to use. Default: MODEL."
    )
    download_dir: str | None = setting(
        None, "Folder for the model's downloads. Default: the Hugging Face cache."
    )
    hf_token: str | None = setting(
        None, "Token for the hub. Prefer the variable HF_TOKEN, which process lists do not show."
    )
    load_format: Literal["auto", "dummy"] = setting(
        "auto", "With dummy, the weights are random and are not downloaded. It is for benchmarks."
    )
    trust_remote_code: bool = setting(
        False, "Allow the model's repository to run its own tokenizer code."
    )
    runner: Literal["auto", "generate", "pooling"] = setting(
        "auto",
        "With pooling, a language model makes embeddings of its last token's hidden state. A "
        "sentence-transformers model or a classifier needs no flag.",
    )
    language_model_only: bool = setting(
        False, "Serve only the text of a model that reads images, and leave its vision tower out."
    )
    limit_mm_per_prompt: str | None = setting(
        None,
        f'Most images in a prompt, as JSON: {{"image": 4}}. The default is {MAX_IMAGES}.',
        json=True,
    )
    mm_processor_kwargs: str | None = setting(
        None,
        'Options for resizing images, as JSON: {"max_pixels": 1000000}. A request may set its own.',
        json=True,
    )

    @property
    def max_images(self) -> int:
        """A limit is a count, or an object with one. Video and audio stay within any limit."""
        counts = {}
        for kind, limit in self.json_object("limit_mm_per_prompt").items():
            count = limit.get("count", MAX_IMAGES) if isinstance(limit, dict) else limit
            if kind not in ("image", "video", "audio") or type(count) is not int or count < 0:
                raise StartupError(
                    f'--limit-mm-per-prompt takes counts, as in {{"image": 4}}, not {kind}: {limit}'
                )
            counts[kind] = count
        return 0 if self.language_model_only else counts.get("image", MAX_IMAGES)


@dataclass(frozen=True)
class LifetimeSettings(Settings):
    max_request_time: float = setting(
        3600.0,
        "Seconds after which a request fails, including the time that it waits.",
        least=0.1,
        most=604800,
    )
    resume_window: float = setting(
        600.0, "Seconds for which a resumable stream is kept after it ends.", least=0, most=604800
    )
    max_resume_bytes: int = setting(
        256 << 20,
        "Memory for resumable streams when there is no Kafka. Beyond it, the oldest are dropped.",
        least=0,
        size=True,
    )

    @property
    def retention(self) -> float:
        """Seconds for which a request's records may still be needed."""
        return self.max_request_time + self.resume_window


@dataclass(frozen=True)
class LogSettings(Settings):
    log_level: Literal["debug", "info", "warning", "error", "critical"] = setting(
        "info", "Least severe messages to log. debug adds the requests of probes and scrapers."
    )


@dataclass(frozen=True)
class TelemetrySettings(Settings):
    otlp_traces_endpoint: str | None = setting(
        None,
        "URL of an OpenTelemetry collector for traces. The standard OTEL_* variables work too.",
    )
    log_stats: bool = setting(True, "Log a line of each model's load while it has work.")
    log_stats_interval: float = setting(10.0, "Seconds between the lines of load.", least=0.1)
