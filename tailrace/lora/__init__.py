"""`LoRARequest`, under the module path that vLLM uses."""
