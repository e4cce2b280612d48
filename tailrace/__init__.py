"""Tailrace: a fast, readable LLM server that never loses a request."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tailrace.inputs import TextPrompt, TokensPrompt
from tailrace.lora.request import LoRARequest
from tailrace.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestMetrics,
    RequestOutput,
    RerankResult,
    ScoringOutput,
    ScoringRequestOutput,
)
from tailrace.pooling_params import PoolingParams
from tailrace.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from tailrace_shared.version import VERSION

if TYPE_CHECKING:
    from tailrace.engine.arg_utils import AsyncEngineArgs, EngineArgs
    from tailrace.engine.async_llm_engine import AsyncLLM, AsyncLLMEngine
    from tailrace.llm import LLM

__version__ = VERSION
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "RerankResult",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
# These are imported only when they are asked for, so that the command line starts quickly.
LAZY_MODULES = {
    "LLM": "tailrace.llm",
    "AsyncEngineArgs": "tailrace.engine.arg_utils",
    "AsyncLLM": "tailrace.engine.async_llm_engine",
    "AsyncLLMEngine": "tailrace.engine.async_llm_engine",
    "EngineArgs": "tailrace.engine.arg_utils",
}


def __getattr__(name: str) -> Any:
    if name in LAZY_MODULES:
        return getattr(import_module(LAZY_MODULES[name]), name)
    raise AttributeError(f"module 'tailrace' has no attribute {name!r}")
