"""Tailrace: a fast, readable LLM server that never loses a request."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tailrace.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
    RerankResult,
    ScoringOutput,
    ScoringRequestOutput,
)
from tailrace.sampling_params import SamplingParams, StructuredOutputsParams
from tailrace_shared.version import VERSION

if TYPE_CHECKING:
    from tailrace.llm import LLM

__version__ = VERSION
__all__ = [
    "LLM",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "Logprob",
    "RequestOutput",
    "RerankResult",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
]


def __getattr__(name: str) -> Any:
    """Import `LLM` only when it is asked for, so that the command line starts quickly."""
    if name == "LLM":
        return import_module("tailrace.llm").LLM
    raise AttributeError(f"module 'tailrace' has no attribute {name!r}")
