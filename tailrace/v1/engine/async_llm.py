"""`AsyncLLM`, under the module path that vLLM uses."""

from tailrace.engine.async_llm_engine import AsyncLLM

__all__ = ["AsyncLLM"]
