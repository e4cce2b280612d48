"""The files that weights come from: safetensors, GGUF, and the cache of packed weights."""
