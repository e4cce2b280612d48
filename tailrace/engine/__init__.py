"""The async engine and its arguments, under the module paths that vLLM uses."""
