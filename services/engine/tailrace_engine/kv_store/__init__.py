"""The KV store: a second level of the prefix cache, in host memory and on disk."""
