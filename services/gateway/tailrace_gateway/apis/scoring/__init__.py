"""Reranking as Jina and Cohere have it, and vLLM's routes that score and classify."""
