"""vLLM's module paths, for `python -m`."""
