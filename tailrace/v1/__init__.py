"""More of the module paths that vLLM uses."""
