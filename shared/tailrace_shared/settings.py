"""Settings are frozen dataclasses whose fields are also the command line's flags."""

import re
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from tailrace_shared.errors import StartupError

T = TypeVar("T")
MAX_LOGPROBS = 20
SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgtKMGT])(i?B)?)?")


def setting(
    default: T, about: str, *, least: float | None = None, most: float | None = None, **more: Any
) -> T:
    """Declare a flag. With `size=True` it takes suffixes, as `parse_size` does."""
    return field(default=default, metadata={"help": about, "least": least, "most": most, **more})


def parse_size(text: str) -> int:
    """Read 8k as 8,000 and 8K as 8,192, as vLLM does, and 2GB and 2GiB as usual."""
    if not (match := SIZE.fullmatch(text.strip())):
        raise ValueError(f"{text!r} is not a size such as 4096, 8k, 8K or 2GiB")
    number, prefix, unit = match.groups()
    binary = unit == "iB" if unit else (prefix or "").isupper()
    power = " kmgt".index(prefix.lower()) if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Settings:
    def __post_init__(self) -> None:
        for each in fields(self):
            value, least, most = (
                getattr(self, each.name),
                *map(each.metadata.get, ("least", "most")),
            )
            if value is not None and least is not None and not value >= least:
                raise StartupError(f"{flag(each.name)} must be at least {least}, not {value}")
            if value is not None and most is not None and not value <= most:
                raise StartupError(f"{flag(each.name)} must be at most {most}, not {value}")


@dataclass(frozen=True)
class ModelSettings(Settings):
    served_model_name: tuple[str, ...] = setting((), "Names that clients use. Default: MODEL.")
    revision: str | None = setting(None, "Branch, tag or commit on the hub.")
    tokenizer: str | None = setting(None, "Hub name or folder of the tokenizer. Default: MODEL.")
    trust_remote_code: bool = setting(False, "Let the repository's tokenizer code run.")


@dataclass(frozen=True)
class LifetimeSettings(Settings):
    max_request_time: float = setting(
        3600.0, "Seconds after which a request fails, waiting included.", least=0.1, most=604800
    )
    resume_window: float = setting(
        600.0, "Seconds for which a resumable stream is kept after it ends.", least=0, most=604800
    )
    max_resume_bytes: int = setting(
        256 << 20,
        "With no broker: memory for resumable streams. Past it, the oldest are forgotten.",
        least=0,
        size=True,
    )

    @property
    def retention(self) -> float:
        return self.max_request_time + self.resume_window


@dataclass(frozen=True)
class TelemetrySettings(Settings):
    otlp_traces_endpoint: str | None = setting(
        None, "Where traces go. The standard OTEL_* variables work too."
    )
